"""A table of rules between Hugging Face's tensors and another layout's, and its expansion for one model."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from string import Formatter
from typing import Annotated

import msgspec

from tensorferry.dtypes import parse_floating_dtype
from tensorferry.errors import MappingError, RequestError
from tensorferry.layouts.axes import Axes
from tensorferry.layouts.config import ModelConfig
from tensorferry.limits import MAX_TENSORS

_LAYER_FIELDS = {"layer", "block", "phase"}


class Factor(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One of the model's sizes, to a power."""

    size: str
    power: float = 1.0
    rounded_to: str | None = None


class Rule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The layout's tensor `name` is Hugging Face's, rearranged by `axes`, times `scale`, plus `offset`.

    Hugging Face tensors that share a `name` are stacked on `stack_axis`, in order.
    """

    huggingface: str
    name: str
    axes: str
    scale: Factor | float = 1.0
    offset: float = 0.0
    when: str | None = None
    stack_axis: int = 0


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    rules: tuple[Rule, ...] = ()
    extends: str | None = None
    """A known family whose rules apply too, except where this table has one for the same Hugging Face tensor."""
    sizes: dict[str, str | int] = {}
    """More names for sizes: each is a number or a key of the config."""
    cycle: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)] = ("",)
    """Layer i is `{phase}` number i % len(cycle) of `{block}` i // len(cycle)."""
    vocab_sizes: dict[int, int] = {}
    """The layout's vocabulary size for a Hugging Face one, where released models differ."""
    pads_vocab: bool = False
    """Whether the layout's own importer adds zero rows to reach a larger vocabulary."""


@dataclass(frozen=True, slots=True)
class Move:
    """One Hugging Face tensor's share of one of the layout's."""

    huggingface: str
    axes: Axes
    scale: float
    offset: float
    stack_axis: int | None


def expand(table: Table, config: ModelConfig) -> dict[str, list[Move]]:
    """The moves behind each of the layout's tensors. A tensor with several is their stack."""
    config = replace(config, aliases=table.sizes)
    moves: defaultdict[str, list[Move]] = defaultdict(list)
    rules = [rule for rule in table.rules if config.holds(rule.when)]
    for rule in rules:
        before, after = Axes.parse(rule.axes)
        axes = Axes(before, after, {factor: config.size(factor) for axis in before for factor in axis})
        fields, name_fields = _fields(rule.huggingface), _fields(rule.name)
        folded = fields - name_fields - ({"layer"} if name_fields & _LAYER_FIELDS else set())
        stacked = bool(folded) or sum(other.name == rule.name for other in rules) > 1
        if fields - {"layer", "expert"} or name_fields - _LAYER_FIELDS - {"expert"} or len(folded) > 1:
            raise RequestError(
                f"The rule for {rule.huggingface!r} may use {{layer}} and {{expert}}, and stack only one."
            )
        if not 0 <= rule.stack_axis <= len(after) or not (scale := _scale(rule.scale, config)):
            raise RequestError(f"The rule for {rule.huggingface!r} has a stack_axis out of range, or a scale of zero.")
        if not all(map(math.isfinite, (scale, 1 / scale, rule.offset))):
            raise RequestError(f"The rule for {rule.huggingface!r} has a scale or an offset that is not finite.")
        layers, experts = (config.size(f"{field}s") if field in fields else 1 for field in ("layer", "expert"))
        if layers * experts * len(rules) > MAX_TENSORS:
            raise MappingError(f"config.json implies more than {MAX_TENSORS} tensors, which is the limit.")
        for layer in range(layers):
            block, phase = divmod(layer, len(table.cycle))
            for expert in range(experts):
                values = {"layer": layer, "expert": expert, "block": block, "phase": table.cycle[phase]}
                move = Move(
                    rule.huggingface.format_map(values), axes, scale, rule.offset, rule.stack_axis if stacked else None
                )
                moves[rule.name.format_map(values)].append(move)
    names = [move.huggingface for group in moves.values() for move in group]
    if len(set(names)) < len(names):
        raise RequestError("Two rules of the table apply to one Hugging Face tensor.")
    return dict(moves)


def _fields(template: str) -> set[str]:
    try:
        return {f"{name}{spec}{how or ''}" for _, name, spec, how in Formatter().parse(template) if name is not None}
    except ValueError as error:
        raise RequestError(f"The name {template!r} in the table is malformed: {error}.") from None


def _scale(scale: Factor | float, config: ModelConfig) -> float:
    if not isinstance(scale, Factor):
        return scale
    try:
        value = math.pow(config.size(scale.size), scale.power)
    except (OverflowError, ValueError):  # too large, or a negative power of zero
        return math.inf
    return float(parse_floating_dtype(scale.rounded_to).type(value)) if scale.rounded_to else value
