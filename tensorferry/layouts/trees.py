"""Find a model's weights in a saved tree and recognise their layout; and wrap weights as a consumer expects them."""

import re
from dataclasses import dataclass

import numpy as np

from tensorferry.checkpoint import Array, Checkpoint, Constant, Leaves, name_of
from tensorferry.errors import MappingError, listing
from tensorferry.host_tensor import HostTensor
from tensorferry.layouts import scan
from tensorferry.layouts.base import CONFIG
from tensorferry.layouts.mapping import Tensors
from tensorferry.layouts.report import Report
from tensorferry.layouts.table import Table
from tensorferry.types import TensorKind

_TRAINING_STATE = re.compile(
    r"(?:.*?/)??(?:opt_state|optimizer|optimizer_state|nnx_aux|rngs?|rng_key|prng_key|dropout_rng)(?=/|$)"
)
_STEP = re.compile(r"(?:.*/)?(?:global_)?step(?=(?:/value)?$)")

# Each matches what comes before the model's root. The first layout with a match is the checkpoint's.
_ROOTS = {
    "maxtext": re.compile(r"(.*?/|)(?=token_embedder/embedding|decoder/(?:layers|decoder_norm|logits_dense))"),
    "tunix": re.compile(r"(.*?/|)(?=embedder/input_embedding|layers/\d+/(?:attn|mlp)/\w+/(?:w|kernel)_lora_)"),
    "huggingface": re.compile(r"(.*?/|)(?=(?:(?:language_)?model[./])+embed_tokens[./]weight)"),
}


@dataclass(frozen=True)
class Weights:
    layout: str
    """"huggingface", "maxtext" (always unscanned here), "tunix", or "custom" for one that only a user's table knows."""
    tensors: Tensors


def find_weights(checkpoint: Checkpoint, custom: Table | None, report: Report, *, custom_is_source: bool) -> Weights:
    tensors: Tensors = {}
    for path, leaf in checkpoint.leaves.items():
        name = name_of(path)
        state = _TRAINING_STATE.match(name) or _STEP.match(name)
        if state or not isinstance(leaf, Array) or leaf.kind in (TensorKind.PRNG_KEY, TensorKind.SCALAR):
            report.leave_out(state[0] if state else name)
        else:
            tensors[name] = leaf.tensor
    unboxed = {name.removesuffix("/value"): tensor for name, tensor in tensors.items()}
    if len(unboxed) == len(tensors) < 2 * sum(name.endswith("/value") for name in tensors):  # an NNX state
        tensors = unboxed

    patterns = dict(_ROOTS)
    if custom and custom.rules and custom_is_source:
        first = re.sub(r"\\\{\w+\\\}", r"\\w*", re.escape(custom.rules[0].name))
        patterns = {
            "maxtext": _ROOTS["maxtext"],
            "tunix": _ROOTS["tunix"],
            "custom": re.compile(f"(.*?/|)(?={first}$)"),
        }
    for layout, pattern in patterns.items():
        roots = {match[1] for name in tensors if (match := pattern.match(name))}
        if len(roots) > 1:
            raise MappingError(
                f"{checkpoint.uri} holds several models, under {listing(roots)}. Choose one with --select."
            )
        if roots:
            return _below(roots.pop(), layout, tensors)
    if CONFIG in checkpoint.side_files or (custom and not custom_is_source):
        return Weights("huggingface", tensors)
    raise MappingError(
        f"The layout of {checkpoint.uri} is not Hugging Face's, MaxText's or Tunix's: it holds {listing(tensors)}. "
        "Describe it with --mapping (see docs/conversion.md), or leave out --to to keep the tree."
    )


def _below(root: str, layout: str, tensors: Tensors) -> Weights:
    """Anything outside the root keeps its full name, so that it is reported as having no rule."""
    found = {name.removeprefix(root): tensor for name, tensor in tensors.items()}
    if layout == "huggingface":
        found = {name.replace("/", "."): tensor for name, tensor in found.items()}
    if len(found) < len(tensors):
        raise MappingError(f"Tensors inside and outside {root!r} share a name. Choose with --select.")
    return Weights(layout, scan.unscan(found) if layout == "maxtext" else found)


def wrap(layout: str, tensors: Tensors) -> Leaves:
    if layout == "huggingface":
        return {(name,): Array(tensor) for name, tensor in tensors.items()}
    before, after = {"maxtext": (("params", "params"), ()), "tunix": ((), ("value",))}.get(layout, ((), ()))
    leaves: Leaves = {(*before, *name.split("/"), *after): Array(tensor) for name, tensor in tensors.items()}
    if layout == "maxtext":
        leaves |= {
            ("step",): Array(HostTensor(np.zeros((), np.int64)), TensorKind.SCALAR),
            ("opt_state",): Constant("dict"),
        }
    return leaves
