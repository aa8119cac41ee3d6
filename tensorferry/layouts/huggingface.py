"""Bring the several spellings of a Hugging Face model's tensors to the one that the tables use."""

import re

from tensorferry.derived import Expected, Taken, Window
from tensorferry.errors import MappingError
from tensorferry.layouts.config import ModelConfig
from tensorferry.layouts.mapping import Tensors
from tensorferry.layouts.parts import EMBEDDING, HEAD
from tensorferry.layouts.report import Report
from tensorferry.tensor import Tensor

_TEXT_PREFIX = re.compile(r"^(?:language_model\.model\.|model\.language_model\.)")
_VISION = re.compile(r"(?:model\.)?(?:vision_tower|multi_modal_projector)(?=\.)")
_FUSED_EXPERTS = re.compile(r"(model\.layers\.\d+)\.(?:mlp|block_sparse_moe)\.experts\.(gate_up_proj|down_proj)")
_EXPERT_NAMES = {"mixtral": ("block_sparse_moe", "w1", "w3", "w2")}


def text_name(name: str) -> str:
    """A multimodal model's tensor, named as in its language model."""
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

    if config.holds("tie_word_embeddings") and HEAD in result and EMBEDDING in result:
        error = MappingError(
            f"config.json ties {HEAD!r} to {EMBEDDING!r}, but the checkpoint holds different values for them. "
            "Set tie_word_embeddings to false."
        )
        report.checks.append(Expected(result.pop(HEAD), result[EMBEDDING], error))
        report.leave_out(HEAD)
    return result
