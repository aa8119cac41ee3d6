"""A Hugging Face model's tensors: their several spellings, and their agreement with a config."""

import re

from tensorferry.boxes import Shape
from tensorferry.derived import Expected, Taken, Window
from tensorferry.errors import MappingError
from tensorferry.layouts import maxtext
from tensorferry.layouts.config import ModelConfig
from tensorferry.layouts.mapping import Tensors, huggingface_shapes, require_tensors
from tensorferry.layouts.parts import EMBEDDING, HEAD
from tensorferry.layouts.report import Report
from tensorferry.layouts.table import expand
from tensorferry.tensor import Tensor

_TEXT_PREFIX = re.compile(r"^(?:language_model\.model\.|model\.language_model\.|(?=(?:embed_tokens|layers|norm)\.))")
_VISION = re.compile(r"(?:model\.)?(?:vision_tower|multi_modal_projector)(?=\.)")
_FUSED_EXPERTS = re.compile(r"(model\.layers\.\d+)\.(?:mlp|block_sparse_moe)\.experts\.(gate_up_proj|down_proj)")
_EXPERT_NAMES = {"mixtral": ("block_sparse_moe", "w1", "w3", "w2")}


def text_name(name: str) -> str:
    """A tensor of a multimodal or a headless model, named as in the causal language model."""
    return _TEXT_PREFIX.sub("model.", name).removeprefix("language_model.")


def normalise(tensors: Tensors, config: ModelConfig, report: Report) -> Tensors:
    module, gate, up, down = _EXPERT_NAMES.get(config.family, ("mlp", "gate_proj", "up_proj", "down_proj"))
    pairs: list[tuple[str, Tensor]] = []
    for stored_name, tensor in tensors.items():
        name = text_name(stored_name)
        if config.is_multimodal and (vision := _VISION.match(name)):
            report.leave_out(vision[0])
        elif name.endswith(".rotary_emb.inv_freq"):  # a cache of what the config determines
            report.leave_out(name)
        elif (fused := _FUSED_EXPERTS.fullmatch(name)) and len(tensor.shape) == 3:
            # transformers 5 holds all of a layer's experts in one tensor, with the gate's half first.
            half = tensor.shape[1] // 2
            for expert in range(tensor.shape[0]):
                one = Taken(tensor, 0, expert)
                parts = (
                    {down: one}
                    if fused[2] == "down_proj"
                    else {gate: Window(one, 0, 0, half), up: Window(one, 0, half, tensor.shape[1] - half)}
                )
                pairs += [(f"{fused[1]}.{module}.experts.{expert}.{part}.weight", each) for part, each in parts.items()]
        else:
            pairs.append((name.replace(".mlp.gate.", f".{module}.gate."), tensor))
    result: Tensors = dict(pairs)
    if len(result) < len(pairs):
        raise MappingError("The checkpoint holds some tensors twice, in two of Hugging Face's spellings.")

    if config.holds("tie_word_embeddings") and HEAD in result:
        if EMBEDDING not in result:
            result[EMBEDDING] = result.pop(HEAD)
            return result
        error = MappingError(
            f"config.json ties {HEAD!r} to {EMBEDDING!r}, but the checkpoint holds different values for them. "
            "Set tie_word_embeddings to false."
        )
        report.checks.append(Expected(result.pop(HEAD), result[EMBEDDING], error))
        report.leave_out(HEAD)
    return result


def expected_shapes(config: ModelConfig) -> dict[str, Shape] | None:
    """The causal language model's tensors, or None for a family that has no table."""
    table = maxtext.TABLES.get(config.family)
    return None if table is None else huggingface_shapes(expand(table, config))


def check_against_config(tensors: Tensors, config: ModelConfig, source_family: str | None, report: Report) -> None:
    """For tensors that stay in this layout, as those of any model may. They are checked as far as we know the model."""
    if source_family not in (None, config.family):
        raise MappingError(f"The source is a {source_family} model, but the base is a {config.family} one.")
    kinds = " ".join(map(str, config.document.get("architectures") or ["ForCausalLM"]))
    is_causal = re.search("For(CausalLM|ConditionalGeneration)", kinds)
    if not is_causal or config.is_quantised or (shapes := expected_shapes(config)) is None:
        return
    found = normalise(tensors, config, Report(checks=report.checks))
    # Biases and heads that no table has may be the model's own. A surplus layer never is.
    layers = {name.split(".")[2] for name in shapes if name.startswith("model.layers.")}
    surplus = {name for name in found if name.startswith("model.layers.") and name.split(".")[2] not in layers}
    require_tensors({name: tensor for name, tensor in found.items() if name in shapes or name in surplus}, shapes)
