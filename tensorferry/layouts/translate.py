"""One conversion, from metadata alone: the weights go to Hugging Face's layout, and from there to the target."""

import re
from dataclasses import replace

from tensorferry.checkpoint import Checkpoint
from tensorferry.derived import cast
from tensorferry.errors import RequestError
from tensorferry.layouts import families, huggingface, lora, scan, trees
from tensorferry.layouts.base import Base
from tensorferry.layouts.mapping import Mapper, Tensors
from tensorferry.layouts.report import Report
from tensorferry.layouts.table import expand
from tensorferry.layouts.translation import Options, Translation
from tensorferry.layouts.trees import Weights
from tensorferry.serializer.header import SINGLE_FILE


def translate(source: Checkpoint, options: Options) -> Translation:
    translator = _Translator(source, options)
    return translator.adapter_for_peft() if options.to == "peft" else translator.model()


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

    def model(self) -> Translation:
        options, adapter = self.options, self.options.adapter
        weights = self._weights(self.source)
        if adapter is not None and adapter.uri == self.source.uri:
            weights = replace(weights, tensors={n: t for n, t in weights.tensors.items() if not lora.is_factor(n)})
        target = (options.to or "custom").removesuffix("-unscanned")
        if options.table and (weights.layout == "huggingface") == (target == "huggingface"):
            raise RequestError("A mapping leads from Hugging Face's layout or to it. Convert in two steps.")
        if weights.layout == target == "maxtext" and adapter is None and options.vocab_size is None:
            return self._restacked(weights.tensors)

        tensors = self._to_huggingface(weights, target)
        dtypes = {name: tensor.dtype if options.dtype is None else options.dtype for name, tensor in tensors.items()}
        if adapter is not None:
            self.base.config.require_unquantised("merging an adapter into it")
            updates, others = self._updates(adapter)
            stored = {huggingface.text_name(name): name for name in tensors}
            tensors = lora.merge(tensors, {stored.get(huggingface.text_name(n), n): u for n, u in updates.items()})
            unused = ", and none of its other weights" if others and adapter.uri != self.source.uri else ""
            self.report.notes.append(f"Merged {len(updates)} LoRA updates from {adapter.uri}{unused}.")
        if target == "huggingface":
            return self._folder({name: cast(tensor, dtypes[name], name) for name, tensor in tensors.items()})
        return self._step(target, self._mapper(target).from_huggingface(tensors, dtypes))

    def adapter_for_peft(self) -> Translation:
        updates, others = self._updates(self.options.adapter or self.source)
        for name in others:
            self.report.leave_out(name)
        config = self.base.config
        if (shapes := huggingface.expected_shapes(config)) is not None:
            lora.require_fit(shapes, {huggingface.text_name(name): update for name, update in updates.items()})
        hub_name = re.sub(r"^hf://(.*)@.*", r"\1", self.base.origin)
        tensors, files = lora.to_peft(updates, hub_name, config.size("layers"))
        leaves = trees.wrap("huggingface", {name: cast(t, self.options.dtype, name) for name, t in tensors.items()})
        return Translation(Checkpoint(leaves, side_files=files), plain_file=lora.PEFT_WEIGHTS, report=self.report)

    def _weights(self, checkpoint: Checkpoint) -> Weights:
        is_export = self.options.to == "huggingface"
        return trees.find_weights(checkpoint, self.options.table, self.report, custom_is_source=is_export)

    def _mapper(self, layout: str, report: Report | None = None) -> Mapper:
        config = self.base.config
        config.require_unquantised("changing its layout")
        table = families.table_for(layout, config.family, self.options.table)
        return Mapper(table, expand(table, config), self.options.vocab_size, report or self.report)

    def _restacked(self, tensors: Tensors) -> Translation:
        """MaxText to MaxText. Values pass through untouched, so a config is needed only to check them."""
        if self.options.base:
            self._mapper("maxtext", Report()).to_huggingface(tensors)
        else:
            families.require_known_names("maxtext", tensors)
        return self._step("maxtext", {name: cast(tensor, self.options.dtype, name) for name, tensor in tensors.items()})

    def _to_huggingface(self, weights: Weights, target: str) -> Tensors:
        config, vocab_size = self.base.config, self.options.vocab_size
        if target == "huggingface" and vocab_size is not None and vocab_size != config.size("vocab"):
            raise RequestError(f"A Hugging Face folder must have its config's vocabulary size, {config.size('vocab')}.")
        if weights.layout != "huggingface":
            return self._mapper(weights.layout).to_huggingface(weights.tensors)
        if target != "huggingface":
            return huggingface.normalise(weights.tensors, config, self.report)
        huggingface.check_against_config(weights.tensors, config, self.options.source_family, self.report)
        return weights.tensors

    def _updates(self, adapter: Checkpoint) -> tuple[dict[str, lora.Update], list[str]]:
        """The adapter's updates by Hugging Face name, and the names of the weights that lie beside its factors."""
        if lora.is_peft(adapter):
            return lora.from_peft(adapter, self.options.lora_alpha), []
        weights = self._weights(adapter)
        factors = {name: tensor for name, tensor in weights.tensors.items() if lora.is_factor(name)}
        updates = lora.from_qwix(adapter, factors, self._mapper(weights.layout).moves, self.options.lora_alpha)
        return updates, [name for name in weights.tensors if name not in factors]

    def _folder(self, tensors: Tensors) -> Translation:
        base = self.base
        if base.config.is_multimodal and not any("vision_tower" in name for name in tensors):
            base = base.text_only()
            self.report.notes.append(
                "The base is multimodal and the weights are not, so the config is its text model's."
            )
        checkpoint = Checkpoint(trees.wrap("huggingface", tensors), side_files=base.beside(tensors.values()))
        return Translation(checkpoint, plain_file=SINGLE_FILE, report=self.report)

    def _step(self, layout: str, tensors: Tensors) -> Translation:
        base, metadata, inner, rope_order = self.options.base, {}, None, None
        if layout == "maxtext":
            scanned = self.options.to == "maxtext"
            tensors = scan.scan(tensors) if scanned else tensors
            metadata, inner = {"scan_layers": scanned}, (0, "items")
            rope_order = "interleaved" if base and base.config.holds("interleaved_rope") else "split"
        elif layout == "tunix":
            inner = (self.source.step or 0, "model_params")
        files = replace(base, rope_order=rope_order).remembered() if base else {}
        checkpoint = Checkpoint(trees.wrap(layout, tensors), metadata=metadata, side_files=files)
        return Translation(checkpoint, inner, report=self.report)
