"""LoRA adapters from PEFT, Tunix or MaxText, brought to Hugging Face's axes, then merged or written for PEFT."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from tensorferry import documents
from tensorferry.boxes import Shape
from tensorferry.checkpoint import Checkpoint, name_of
from tensorferry.derived import LowRankSum, Rearranged, Taken, cast
from tensorferry.dtypes import FLOATING
from tensorferry.errors import MappingError, RequestError, listing
from tensorferry.layouts.axes import Axes
from tensorferry.layouts.mapping import Tensors, require_shape
from tensorferry.layouts.table import Move
from tensorferry.tensor import Tensor

PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"

_PEFT_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_QWIX_NAME = re.compile(r"(.+)_lora_([ab])")


@dataclass(frozen=True)
class Update:
    """A weight gains `alpha / rank * up @ down`."""

    down: Tensor
    up: Tensor
    alpha: float

    @property
    def rank(self) -> int:
        return self.down.shape[0]


class _PeftConfig(msgspec.Struct):
    peft_type: str = "LORA"
    lora_alpha: float | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    init_lora_weights: Any = True
    # Each of these changes what the adapter computes.
    use_dora: Any = None
    fan_in_fan_out: Any = None
    layer_replication: Any = None
    alora_invocation_tokens: Any = None
    use_qalora: Any = None
    target_parameters: Any = None


def is_factor(name: str) -> bool:
    return bool(_QWIX_NAME.fullmatch(name))


def is_peft(adapter: Checkpoint) -> bool:
    return PEFT_CONFIG in adapter.side_files or any(_PEFT_NAME.fullmatch(name_of(path)) for path in adapter.leaves)


def from_peft(adapter: Checkpoint, alpha: float | None) -> dict[str, Update]:
    where = f"The {PEFT_CONFIG} of {adapter.uri}"
    config = documents.decode_edited(adapter.side_files.get(PEFT_CONFIG, b"{}"), _PeftConfig, where, RequestError)
    unsupported = [name for name in config.__struct_fields__[5:] if getattr(config, name)]
    if config.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal"):  # the rest alter the base too
        unsupported.append(f"init_lora_weights={config.init_lora_weights}")
    if unsupported or config.peft_type != "LORA":
        raise MappingError(f"{where} uses {listing(unsupported or [config.peft_type])}. Only plain LoRA can be merged.")
    alpha = _alpha(config.lora_alpha, alpha, adapter)
    tensors = {name_of(path): leaf.tensor for path, leaf in adapter.arrays().items()}
    try:
        patterns = [(re.compile(rf"(.*\.)?({text})"), value) for text, value in (config.alpha_pattern or {}).items()]
    except (re.error, OverflowError, RecursionError) as error:
        raise RequestError(f"{where} has an alpha_pattern that is not a regular expression: {error}.") from None
    updates = {}
    for module, (down, up) in _pairs(tensors, _PEFT_NAME).items():
        own = next((value for pattern, value in patterns if pattern.fullmatch(module)), alpha)
        updates[f"{module}.weight"] = Update(down, up, own * math.sqrt(down.shape[0]) if config.use_rslora else own)
    return updates


def from_qwix(
    adapter: Checkpoint, tensors: Tensors, moves: dict[str, list[Move]], alpha: float | None
) -> dict[str, Update]:
    """Tunix and MaxText both train with Qwix, whose factors are `(inputs, rank)` and `(rank, outputs)`."""
    recorded = adapter.metadata.get("lora")
    recorded = recorded.get("lora_alpha") or None if isinstance(recorded, dict) else None
    if not isinstance(recorded, int | float | None):
        raise MappingError(f"{adapter.uri} records a LoRA alpha of {recorded!r}, which is not a number.")
    alpha = _alpha(recorded, alpha, adapter)
    updates = {}
    for name, (first, second) in _pairs(tensors, _QWIX_NAME).items():
        group = moves.get(name, [])
        if not group or any(len(move.axes.before) != 2 or ".experts." in move.huggingface for move in group):
            raise MappingError(f"The adapter changes {name!r}, which is not a dense projection of the base model.")
        rank = first.shape[-1]
        for position, move in enumerate(group):
            # Projections that are stored as one stack share their first factor.
            part = second if move.stack_axis is None else _unstack(f"{name}_lora_b", second, position, len(group))
            outputs, inputs = move.axes.before
            order = [factor for axis in move.axes.after for factor in axis]
            sizes = {**move.axes.sizes, "rank": rank}
            stored_in, stored_out = (tuple(f for f in order if f in axis) for axis in (inputs, outputs))
            down = _factor(f"{name}_lora_a", first, Axes((stored_in, ("rank",)), (("rank",), inputs), sizes), -1)
            up = _factor(f"{name}_lora_b", part, Axes((("rank",), stored_out), (outputs, ("rank",)), sizes), 0)
            updates[move.huggingface] = Update(down, cast(up, None, name, 1 / move.scale), alpha)
    return updates


def require_fit(shapes: Mapping[str, Shape], updates: dict[str, Update]) -> None:
    if unknown := [name for name in updates if name not in shapes]:
        raise MappingError(f"The adapter changes {listing(unknown)}, which the model does not have.")
    for name, update in updates.items():
        up, down = update.up.shape, update.down.shape
        if up[1:] != down[:1] or (*up[:1], *down[1:]) != shapes[name] or len(down) != 2:
            raise MappingError(
                f"The adapter's factors {up} and {down} do not fit {name!r}, whose shape is {shapes[name]}. "
                "Was it trained on this model?"
            )


def merge(tensors: Tensors, updates: dict[str, Update]) -> Tensors:
    """The merged tensors are float32 or wider, so that the caller rounds them only once."""
    require_fit({name: tensor.shape for name, tensor in tensors.items()}, updates)
    merged = dict(tensors)
    for name, update in updates.items():
        weight = tensors[name]
        if weight.dtype not in FLOATING or weight.dtype.itemsize < 2:
            raise MappingError(f"Tensor {name!r} is {weight.dtype}. Dequantise the model before merging an adapter.")
        merged[name] = LowRankSum(weight, update.up, update.down, update.alpha / update.rank, name)
    return merged


def to_peft(updates: dict[str, Update], base_name: str, layer_count: int) -> tuple[Tensors, dict[str, bytes]]:
    modules = {name.removesuffix(".weight"): update for name, update in updates.items()}
    tensors = {}
    for module, update in modules.items():
        tensors[f"base_model.model.{module}.lora_A.weight"] = update.down
        tensors[f"base_model.model.{module}.lora_B.weight"] = update.up
    usual = next(iter(modules.values()))
    short_names = {module.rpartition(".")[2] for module in modules}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": usual.rank,
        "lora_alpha": int(usual.alpha) if usual.alpha % 1 == 0 else usual.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": sorted(short_names if len(modules) == len(short_names) * layer_count else modules),
        "rank_pattern": {module: u.rank for module, u in modules.items() if u.rank != usual.rank},
        "alpha_pattern": {module: u.alpha for module, u in modules.items() if u.alpha != usual.alpha},
    }
    return tensors, {PEFT_CONFIG: documents.pretty(config)}


def _alpha(recorded: float | None, given: float | None, adapter: Checkpoint) -> float:
    if recorded is not None and given is not None and recorded != given:
        raise RequestError(f"{adapter.uri} records a LoRA alpha of {recorded:g}, but {given:g} was given.")
    alpha = given if recorded is None else recorded
    if alpha is None:
        raise RequestError(
            f"{adapter.uri} does not record its LoRA alpha. Pass the one it was trained with as --lora-alpha."
        )
    if not 0 < alpha < math.inf:
        raise RequestError(f"The LoRA alpha must be a positive number, not {alpha}.")
    return float(alpha)


def _pairs(tensors: Tensors, pattern: re.Pattern[str]) -> dict[str, tuple[Tensor, Tensor]]:
    matches = {
        name: pattern.fullmatch(name) for name, tensor in tensors.items() if len(tensor.shape) >= 2 and tensor.nbytes
    }
    factors = {(match[1], match[2].lower()): tensors[name] for name, match in matches.items() if match}
    if others := [name for name in tensors if not matches.get(name)]:
        raise MappingError(f"The adapter holds {listing(others)}, which are not LoRA factors and would be lost.")
    if unpaired := [name for name, side in factors if (name, "a" if side == "b" else "b") not in factors]:
        raise MappingError(f"The adapter has only one of the two factors of {listing(unpaired)}.")
    if not factors:
        raise MappingError("The adapter holds no LoRA factors.")
    return {name: (tensor, factors[name, "b"]) for (name, side), tensor in factors.items() if side == "a"}


def _unstack(name: str, second: Tensor, position: int, count: int) -> Tensor:
    require_shape(name, second, (second.shape[0], count, *second.shape[2:]))
    return Taken(second, 1, position)


def _factor(name: str, tensor: Tensor, axes: Axes, rank_axis: int) -> Tensor:
    """Qwix keeps head axes apart for an einsum and flattens them for a dot product. Both are accepted."""
    count = len(tensor.shape)
    others = tuple(axis for axis in range(count) if axis != rank_axis % count)
    groups = (others, (count - 1,)) if rank_axis else ((0,), others)
    flat = Rearranged(tensor, tensor.shape, tuple((axis,) for axis in range(count)), groups)
    require_shape(name, flat, axes.input_shape)
    return axes.apply(flat)
