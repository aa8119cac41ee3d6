"""One conversion, from metadata alone: the weights go to Hugging Face's layout, and from there to the target."""

import re
from dataclasses import dataclass, field, replace

import msgspec

from tensorferry.checkpoint import Checkpoint, name_of
from tensorferry.derived import cast
from tensorferry.dtypes import DType
from tensorferry.errors import MappingError, RequestError
from tensorferry.layouts import families, huggingface, lora, scan, trees
from tensorferry.layouts.base import Base
from tensorferry.layouts.mapping import Mapper, Tensors
from tensorferry.layouts.report import Report
from tensorferry.layouts.table import Table, expand
from tensorferry.layouts.trees import Weights
from tensorferry.serializer.header import SINGLE_FILE
from tensorferry.types import TensorKind

TARGETS = ("huggingface", "maxtext", "maxtext-unscanned", "tunix", "peft")


@dataclass(frozen=True)
class Options:
    to: str | None = None
    dtype: DType | None = None
    base: Base | None = None
    table: Table | None = None
    vocab_size: int | None = None
    adapter: Checkpoint | None = None
    lora_alpha: float | None = None


@dataclass(frozen=True)
class Translation:
    checkpoint: Checkpoint
    inner: tuple[int, str] | None = None
    """The step and item under the destination at which its consumer looks."""
    plain_file: str | None = None
    """For a folder with no Orbax index, the name of its data file."""
    report: Report = field(default_factory=Report)


def cast_leaves(checkpoint: Checkpoint, dtype: DType | None) -> Checkpoint:
    """Cast the floating tensors. A Python float, such as a learning rate, is not a tensor."""
    leaves = dict(checkpoint.leaves)
    for path, leaf in checkpoint.arrays().items() if dtype is not None else ():
        if leaf.kind is not TensorKind.SCALAR:
            leaves[path] = msgspec.structs.replace(leaf, tensor=cast(leaf.tensor, dtype, name_of(path)))
    return replace(checkpoint, leaves=leaves)


def keep_tree(source: Checkpoint, options: Options, *, is_whole: bool) -> Translation:
    """With no target. A Hugging Face folder stays one that transformers loads, unless its names were changed."""
    result, base = cast_leaves(source, options.dtype), options.base
    if base is None:
        files = dict(source.side_files)
    else:
        is_folder = "config.json" in source.side_files and is_whole
        files = base.beside(leaf.tensor for leaf in result.arrays().values()) if is_folder else base.remembered()
    return Translation(Checkpoint(result.leaves, metadata=source.metadata, side_files=files))


def translate(source: Checkpoint, options: Options) -> Translation:
    return _Translator(source, options).run()


class _Translator:
    def __init__(self, source: Checkpoint, options: Options) -> None:
        self.source, self.options, self.report = source, options, Report()

    @property
    def base(self) -> Base:
        if self.options.base is None:
            raise RequestError(
                f"{self.source.uri} has no config.json. Name the model that it was trained from with --base, "
                "as a Hugging Face folder or as hf://org/model."
            )
        return self.options.base

    def run(self) -> Translation:
        options = self.options
        if options.to == "peft":
            return self._peft()
        weights = self._weights(self.source)
        if options.adapter is not None and options.adapter.uri == self.source.uri:
            weights = replace(weights, tensors={n: t for n, t in weights.tensors.items() if not lora.is_factor(n)})
        target = (options.to or "custom").removesuffix("-unscanned")
        if options.table and (weights.layout == "huggingface") == (target == "huggingface"):
            raise RequestError("A mapping leads from Hugging Face's layout or to it. Convert in two steps.")

        if weights.layout == target == "maxtext" and options.adapter is None and options.vocab_size is None:
            if options.base:  # values pass through untouched, but a config at hand must agree with them
                self._mapper(target, Report()).to_huggingface(weights.tensors)
            return self._finish(target, {n: cast(t, options.dtype, n) for n, t in weights.tensors.items()})

        tensors = self._to_hub(weights, target)
        dtypes = {name: tensor.dtype if options.dtype is None else options.dtype for name, tensor in tensors.items()}
        if options.adapter is not None:
            updates = self._updates(options.adapter)
            stored = {huggingface.text_name(name): name for name in tensors}
            tensors = lora.merge(tensors, {stored.get(huggingface.text_name(n), n): u for n, u in updates.items()})
            self.report.notes.append(f"Merged {len(updates)} LoRA updates from {options.adapter.uri}.")
        if target == "huggingface":
            return self._finish(target, {n: cast(t, dtypes[n], n) for n, t in tensors.items()})
        return self._finish(target, self._mapper(target).from_huggingface(tensors, dtypes))

    def _weights(self, checkpoint: Checkpoint) -> Weights:
        return trees.find_weights(
            checkpoint, self.options.table, self.report, custom_is_source=self.options.to == "huggingface"
        )

    def _mapper(self, layout: str, report: Report | None = None) -> Mapper:
        config = self.base.config
        if config.document.get("quantization_config"):
            raise MappingError("config.json describes a quantised model. Dequantise it before converting it.")
        table = families.table_for(layout, config.family, self.options.table)
        return Mapper(table, expand(table, config), self.options.vocab_size, report or self.report)

    def _to_hub(self, weights: Weights, target: str) -> Tensors:
        config, vocab_size = self.base.config, self.options.vocab_size
        if target == "huggingface" and vocab_size is not None and vocab_size != config.size("vocab"):
            raise RequestError(f"A Hugging Face folder must have its config's vocabulary size, {config.size('vocab')}.")
        if weights.layout != "huggingface":
            return self._mapper(weights.layout).to_huggingface(weights.tensors)
        if target != "huggingface":
            return huggingface.normalise(weights.tensors, config, self.report)
        # Any model can stay a Hugging Face model. One that we know is checked against its config.
        kinds = " ".join(map(str, config.document.get("architectures") or ()))
        is_plain = re.search("For(CausalLM|ConditionalGeneration)", kinds) and not config.document.get(
            "quantization_config"
        )
        if is_plain and config.family in families.TABLES["maxtext"]:
            found = huggingface.normalise(weights.tensors, config, Report(checks=self.report.checks))
            self._mapper("maxtext").check_huggingface(found, allow_extra=True)
        return weights.tensors

    def _updates(self, adapter: Checkpoint) -> dict[str, lora.Update]:
        if lora.is_peft(adapter):
            return lora.from_peft(adapter, self.options.lora_alpha)
        weights = self._weights(adapter)
        factors = {name: tensor for name, tensor in weights.tensors.items() if lora.is_factor(name)}
        if len(factors) < len(weights.tensors) and adapter.uri != self.source.uri:
            self.report.notes.append(f"Only the LoRA factors of {adapter.uri} were used, and not its other weights.")
        return lora.from_qwix(adapter, factors, self._mapper(weights.layout).moves, self.options.lora_alpha)

    def _peft(self) -> Translation:
        updates = self._updates(self.options.adapter or self.source)
        tensors, files = lora.to_peft(
            updates, re.sub(r"^hf://(.*)@.*", r"\1", self.base.origin), self.base.config.size("layers")
        )
        leaves = trees.wrap("huggingface", {n: cast(t, self.options.dtype, n) for n, t in tensors.items()})
        return Translation(Checkpoint(leaves, side_files=files), plain_file=lora.PEFT_WEIGHTS, report=self.report)

    def _finish(self, layout: str, tensors: Tensors) -> Translation:
        base, report = self.options.base, self.report
        if layout == "huggingface":
            base = self.base
            if base.config.is_multimodal and not any("vision_tower" in name for name in tensors):
                base = base.text_only()
                report.notes.append(
                    "The base is multimodal and the weights are not, so config.json is its text model's."
                )
            checkpoint = Checkpoint(trees.wrap(layout, tensors), side_files=base.beside(tensors.values()))
            return Translation(checkpoint, plain_file=SINGLE_FILE, report=report)

        metadata, inner = {}, None
        if layout == "maxtext":
            scanned = self.options.to == "maxtext"
            tensors, metadata, inner = (
                scan.scan(tensors) if scanned else tensors,
                {"scan_layers": scanned},
                (0, "items"),
            )
        elif layout == "tunix":
            inner = (self.source.step or 0, "model_params")
        checkpoint = Checkpoint(
            trees.wrap(layout, tensors), metadata=metadata, side_files=base.remembered() if base else {}
        )
        return Translation(checkpoint, inner, report=report)
