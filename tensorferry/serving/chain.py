"""A serving signature: preprocessors, the model and postprocessors, traced link by link on shapes alone."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import jax

from tensorferry.checkpoint import TreePath, nest
from tensorferry.errors import RequestError, TensorferryError, listing
from tensorferry.schema import pytree
from tensorferry.serving import signature
from tensorferry.serving.processor import DataProcessor
from tensorferry.serving.tf_processor import with_shared_sizes
from tensorferry.serving.weights import Weights


@dataclass(frozen=True)
class Definition:
    """A signature as the user gave it."""

    name: str
    function_name: str
    function: Callable[..., Any]
    inputs: Sequence[Any]
    preprocessors: Sequence[DataProcessor] = ()
    postprocessors: Sequence[DataProcessor] = ()
    constraints: Sequence[str] = ()
    examples: Any = None

    @property
    def tensorflow_processors(self) -> list[str]:
        return [each.name for each in (*self.preprocessors, *self.postprocessors) if each.needs_tensorflow]


@dataclass(frozen=True)
class Link:
    """One traced function, or a run of JAX ones."""

    name: str
    function: Callable[..., Any]
    """Takes the tuple of weights, which only the model uses, and then the inputs."""
    inputs: tuple[Any, ...]
    outputs: Any
    is_tensorflow: bool = False
    has_model: bool = False
    parameters: Sequence[str] = ()


@dataclass(frozen=True)
class Chain:
    definition: Definition
    inputs: tuple[Any, ...]
    segments: list[Link]
    """Each TensorFlow processor, and each run of JAX links as one."""

    @property
    def outputs(self) -> Any:
        return plain_containers(self.segments[-1].outputs)


def prepare(definition: Definition, weights: Weights) -> Chain:
    """Raises, naming both sides, if a link cannot take what the one before it gives."""
    inputs = tuple(signature.parse(list(definition.inputs), definition.constraints))
    with weights.tracing():
        try:
            links = _links(definition, weights, inputs, lambda outputs: outputs)
        except RequestError:
            if not definition.tensorflow_processors:
                raise
            # Sizes that TensorFlow cannot infer are kept apart unless a later link needs them equal.
            links = _links(definition, weights, inputs, with_shared_sizes)
    for constraint in definition.constraints:
        if not any(signature.constraints_on(link.inputs, [constraint]) for link in links):
            sizes = listing(signature.names([link.inputs for link in links]))
            raise RequestError(f"The constraint {constraint!r} names a size that is not among the inputs': {sizes}.")
    segments = []
    for is_tensorflow, run in groupby(links, lambda link: link.is_tensorflow):
        adjacent = list(run)
        segments += adjacent if is_tensorflow else [_joined(adjacent)]
    return Chain(definition, inputs, segments)


def _links(definition: Definition, weights: Weights, inputs: Any, adjust: Callable[[Any], Any]) -> list[Link]:
    links: list[Link] = []
    for processor in (*definition.preprocessors, None, *definition.postprocessors):
        if not links and not (processor and processor.needs_tensorflow):
            _refuse_64_bits(inputs)
        try:
            link = _model(definition, weights, inputs) if processor is None else _processor(processor, inputs)
        except TensorferryError:
            raise
        except Exception as error:
            name = definition.function_name if processor is None else processor.name
            origin = f"which {links[-1].name} returns" if links else "the inputs"
            given = f"{signature.describe(list(inputs))}, {origin}"
            using = f", with the weights in {weights.source.uri}" if processor is None else ""
            raise RequestError(
                f"In {definition.name}, {name} cannot be exported on {given}{using}: {type(error).__name__}: {error}"
            ) from error
        links.append(link)
        inputs = signature.arguments(link.outputs)
        if link.is_tensorflow:
            inputs = signature.parse(adjust(inputs), definition.constraints)
    return links


def _refuse_64_bits(inputs: Any) -> None:
    for array in jax.tree.leaves(inputs):
        if array.dtype != signature.STRING and signature.for_jax(array).dtype != array.dtype:
            raise RequestError(
                f"The input {signature.describe(array)!r} is 64-bit, which JAX would narrow. "
                "Use 32 bits, or set JAX_ENABLE_X64=1."
            )


def _model(definition: Definition, weights: Weights, inputs: tuple[Any, ...]) -> Link:
    jitted = jax.jit(lambda arrays, *arguments: definition.function(weights.tree(arrays), *arguments))
    inputs = signature.for_jax(inputs)
    outputs = jitted.eval_shape(weights.abstract, *inputs)
    parameters = _parameters(definition.function)[1:]
    return Link(definition.function_name, jitted, inputs, outputs, has_model=True, parameters=parameters)


def _processor(processor: DataProcessor, inputs: tuple[Any, ...]) -> Link:
    inputs = inputs if processor.needs_tensorflow else signature.for_jax(inputs)
    prepared = processor.prepared_copy(inputs)
    return Link(
        prepared.name,
        lambda _, *arguments: prepared.function(*arguments),
        inputs,
        prepared.output_signature,
        is_tensorflow=prepared.needs_tensorflow,
        parameters=_parameters(prepared.function),
    )


def _parameters(function: Callable[..., Any]) -> list[str]:
    try:
        found = inspect.signature(function).parameters.values()
    except (ValueError, TypeError):  # some built-in functions do not say
        return []
    return [each.name for each in found if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def _joined(links: list[Link]) -> Link:
    def function(arrays: Any, *inputs: Any) -> Any:
        return functools.reduce(lambda value, link: link.function(arrays, *signature.arguments(value)), links, inputs)

    name, has_model = " and ".join(link.name for link in links), any(link.has_model for link in links)
    return Link(name, function, links[0].inputs, links[-1].outputs, False, has_model, links[0].parameters)


def plain_containers(outputs: Any) -> Any:
    """A named tuple or a dataclass becomes a dict, since its class will not be there when the program runs."""
    return nest(with_paths(outputs))


def with_paths(tree: Any) -> list[tuple[TreePath, Any]]:
    pairs: list[tuple[TreePath, Any]] = []

    def collect(path: TreePath, leaf: Any) -> Any:
        pairs.append((path, leaf))
        return leaf

    pytree.map_leaves(collect, tree)
    return pairs
