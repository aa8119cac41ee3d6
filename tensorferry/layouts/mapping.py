"""Apply a table in either direction. Every name and shape is checked against the config first."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorferry.boxes import Shape
from tensorferry.derived import Expected, Stacked, Taken, Window, cast
from tensorferry.dtypes import FLOATING, NAMES, DType
from tensorferry.errors import MappingError, RequestError, listing
from tensorferry.layouts.axes import Axes
from tensorferry.layouts.report import Report
from tensorferry.layouts.table import Move, Table
from tensorferry.limits import MAX_VOCABULARY
from tensorferry.tensor import Tensor

Tensors: TypeAlias = dict[str, Tensor]

_VOCAB = ("vocab",)


@dataclass(frozen=True)
class Mapper:
    """A table, expanded for one model."""

    table: Table
    moves: dict[str, list[Move]]
    vocab_size: int | None
    """The size that the user asked the result to have."""
    report: Report

    def from_huggingface(self, tensors: Tensors, dtypes: Mapping[str, DType]) -> Tensors:
        """`dtypes` gives the result's dtype for each Hugging Face name."""
        require_tensors(tensors, huggingface_shapes(self.moves))
        result, rounded = {}, None
        for name, group in self.moves.items():
            parts = []
            for move in group:
                tensor, axes = tensors[move.huggingface], move.axes
                if _VOCAB in axes.before:
                    tensor, axes = self._pad_vocabulary(move.huggingface, tensor, axes)
                parts.append(_with_values(axes.apply(tensor), dtypes[move.huggingface], name, move.scale, move.offset))
                if parts[-1].dtype.itemsize < 4 and (move.offset or math.frexp(move.scale)[0] != 0.5):
                    rounded = NAMES[parts[-1].dtype]
            result[name] = parts[0] if group[0].stack_axis is None else stack(name, parts, group[0].stack_axis)
        if rounded:
            self.report.notes.append(
                f"This layout rescales some weights, which were then rounded to {rounded}. For a conversion that can "
                "be undone exactly, use --dtype float32."
            )
        return result

    def to_huggingface(self, tensors: Tensors) -> Tensors:
        _require_names(tensors, self.moves)
        result = {}
        for name, group in self.moves.items():
            stored, axes, stack_axis = tensors[name], group[0].axes.inverse, group[0].stack_axis
            has_vocab = _VOCAB in axes.before and stack_axis is None and len(stored.shape) == len(axes.before)
            if has_vocab:
                axes = axes.resized(vocab=stored.shape[axes.before.index(_VOCAB)])
            shape = axes.input_shape
            require_shape(
                name, stored, shape if stack_axis is None else (*shape[:stack_axis], len(group), *shape[stack_axis:])
            )
            for position, move in enumerate(group):
                part = stored if stack_axis is None else Taken(stored, stack_axis, position)
                if has_vocab:
                    tensor = self._crop_vocabulary(name, axes.apply(part), move.axes)
                else:
                    require_shape(name, part, move.axes.inverse.input_shape)
                    tensor = move.axes.inverse.apply(part)
                inverse = (1 / move.scale, -move.offset / move.scale)
                result[move.huggingface] = _with_values(tensor, None, move.huggingface, *inverse)
        return result

    def _pad_vocabulary(self, name: str, tensor: Tensor, axes: Axes) -> tuple[Tensor, Axes]:
        size = axes.sizes["vocab"]
        usual = self.table.vocab_sizes.get(size, size)
        wanted = usual if self.vocab_size is None else self.vocab_size
        if wanted == size:
            return tensor, axes
        if not 0 < wanted <= MAX_VOCABULARY:
            raise RequestError(f"A vocabulary size must be from 1 to {MAX_VOCABULARY:,}, not {wanted}.")
        if wanted < size and wanted != usual:
            raise RequestError(f"A vocabulary size of {wanted} would drop real tokens: the model has {size}.")
        self.report.notes.append(f"{'Padded' if wanted > size else 'Cropped'} {name} from {size} to {wanted} rows.")
        return Window(tensor, axes.before.index(_VOCAB), 0, wanted), axes.resized(vocab=wanted)

    def _crop_vocabulary(self, name: str, tensor: Tensor, axes: Axes) -> Tensor:
        axis, size = axes.before.index(_VOCAB), axes.sizes["vocab"]
        found = tensor.shape[axis]
        if found == size:
            return tensor
        if found != self.table.vocab_sizes.get(size) and not (found > size and self.vocab_size == size):
            problem = f"Tensor {name!r} has a vocabulary of {found}, but config.json says {size}."
            if found < size:
                raise MappingError(f"{problem} Is the base the right model?")
            advice = f"If the rows past {size} are only padding, pass --vocab-size {size}; if not, the base is wrong."
            if not self.table.pads_vocab:
                raise MappingError(f"{problem} {advice}")
            error = MappingError(f"{problem} The extra rows are not zero. {advice}")
            self.report.checks.append(Expected(Window(tensor, axis, size, found - size), None, error))
        change = "Cropped the padding of" if found > size else "Padded"
        self.report.notes.append(f"{change} {name} from {found} to {size} rows.")
        return Window(tensor, axis, 0, size)


def huggingface_shapes(moves: dict[str, list[Move]]) -> dict[str, Shape]:
    return {move.huggingface: move.axes.input_shape for group in moves.values() for move in group}


def require_tensors(tensors: Tensors, shapes: Mapping[str, Shape]) -> None:
    _require_names(tensors, shapes)
    for name, shape in shapes.items():
        require_shape(name, tensors[name], shape)


def stack(name: str, parts: Sequence[Tensor], axis: int) -> Tensor:
    if len(kinds := {(NAMES[part.dtype], part.shape) for part in parts}) > 1:
        raise MappingError(
            f"The parts of {name!r} differ, so they cannot be stacked: {listing(kinds)}. --dtype gives them one dtype."
        )
    return Stacked(parts, axis)


def require_shape(name: str, tensor: Tensor, shape: Shape) -> None:
    if tensor.shape != shape:
        raise MappingError(
            f"Tensor {name!r} has the shape {tensor.shape}, but config.json implies {shape}. Is the base right?"
        )


def _with_values(tensor: Tensor, dtype: DType | None, name: str, scale: float, offset: float) -> Tensor:
    if tensor.dtype not in FLOATING and (scale, offset) != (1, 0):
        raise MappingError(
            f"Tensor {name!r} is {NAMES[tensor.dtype]}, and its rule rescales it. Dequantise the model first."
        )
    return cast(tensor, dtype, name, scale, offset)


def _require_names(found: Collection[str], expected: Collection[str]) -> None:
    problems = []
    if missing := [name for name in expected if name not in found]:
        problems.append(f"The model's config.json calls for {listing(missing)}, which the checkpoint lacks.")
    if extra := [name for name in found if name not in expected]:
        problems.append(f"No rule covers {listing(extra)}.")
    if any("lora" in name.lower() for name in extra):
        problems.append("To merge an adapter, name its checkpoint with --lora.")
    elif problems:
        problems.append(
            "Check that the base is the right model. --select leaves tensors out, and --mapping adds rules."
        )
    if problems:
        raise MappingError(" ".join(problems))
