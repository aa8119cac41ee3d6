"""Lower JAX links to a StableHLO program that takes the weights as arguments."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax

from tensorferry.errors import RequestError, TensorferryError
from tensorferry.serving import placement, signature
from tensorferry.serving.chain import Link, plain_containers
from tensorferry.serving.weights import Weights

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_LOCATIONS = "jax_traceback_in_locations_limit"


def parse_platforms(platforms: str | Sequence[str]) -> list[str]:
    text = platforms if isinstance(platforms, str) else ",".join(platforms)
    names = list(dict.fromkeys(re.findall(r"[^\s,]+", text.lower())))
    if unknown := [name for name in names if name not in _PLATFORMS]:
        raise RequestError(f"A platform must be one of {', '.join(_PLATFORMS)}, not {unknown[0]!r}.")
    return names


def lower(
    link: Link,
    weights: Weights,
    platforms: Sequence[str],
    constraints: Sequence[str],
    finish: Callable[[Any], Any] = plain_containers,
) -> jax.export.Exported:
    """The program `finish(link.function(weights, *inputs))`. Only shapes and dtypes of the weights are used."""

    def program(arrays: tuple[Any, ...], *arguments: Any) -> Any:
        return finish(link.function(arrays, *arguments))

    inputs = link.inputs
    if (relevant := signature.constraints_on(inputs, constraints)) != list(constraints):
        inputs = signature.parse(inputs, relevant)  # a program can check only the sizes that it is given
    try:
        with weights.tracing(), _without_locations():
            arrays = weights.abstract if link.has_model else ()
            exported = jax.export.export(jax.jit(program), platforms=platforms)(arrays, *inputs)
    except TensorferryError:
        raise
    except Exception as error:
        raise RequestError(
            f"{link.name} cannot be exported for {' and '.join(platforms)}: {type(error).__name__}: {error}"
        ) from error
    if exported.nr_devices != (wanted := placement.device_count(weights.axes)):
        raise RequestError(
            f"{link.name} shards over {exported.nr_devices} devices, and the export is for {wanted}. "
            "Give the same axes as `mesh`."
        )
    return exported


@contextmanager
def _without_locations() -> Iterator[None]:
    """Python's stack would put this machine's paths in the program, and make it differ with the caller."""
    before = getattr(jax.config, _LOCATIONS)
    jax.config.update(_LOCATIONS, 0)
    try:
        yield
    finally:
        jax.config.update(_LOCATIONS, before)
