"""What a model's `config.json` says about its tensors, in transformers 4 or 5 spelling."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tensorferry.errors import MappingError

_SIZE_KEYS = {
    "hidden": ("hidden_size",),
    "layers": ("num_hidden_layers",),
    "heads": ("num_attention_heads",),
    "kv_heads": ("num_key_value_heads", "num_attention_heads"),
    "mlp": ("intermediate_size",),
    "vocab": ("vocab_size",),
    "experts": ("num_local_experts", "num_experts"),
    "expert_mlp": ("moe_intermediate_size", "intermediate_size"),
}

_GEMMA_DEFAULTS = {
    "tie_word_embeddings": True,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}

DEFAULTS: dict[str, dict[str, Any]] = {
    "qwen3": {"head_dim": 128},
    "gemma2": _GEMMA_DEFAULTS | {"vocab_size": 256000},
    "gemma3_text": _GEMMA_DEFAULTS | {"vocab_size": 262208},
}
"""Values that released configs leave out because they are transformers' own."""


@dataclass(frozen=True)
class ModelConfig:
    document: Mapping[str, Any]
    """The whole of `config.json`."""
    rope_order: str | None = None
    """"interleaved" or "split", to override what the config implies."""
    aliases: Mapping[str, str | int] = field(default_factory=dict)

    @property
    def is_multimodal(self) -> bool:
        return self.document.get("model_type") == "gemma3" and isinstance(self.document.get("text_config"), dict)

    @property
    def family(self) -> str:
        return "gemma3_text" if self.is_multimodal else str(self.document.get("model_type"))

    @property
    def is_quantised(self) -> bool:
        return bool(self.document.get("quantization_config"))

    def require_unquantised(self, action: str) -> None:
        if self.is_quantised:
            raise MappingError(f"config.json describes a quantised model. Dequantise it before {action}.")

    def get(self, key: str) -> Any:
        text = self.document["text_config"] if self.is_multimodal else self.document
        value = text.get(key)
        return DEFAULTS.get(self.family, {}).get(key) if value is None else value

    def size(self, name: str) -> int:
        """A literal, one of the short names, or any integer of the config."""
        alias = self.aliases.get(name, name)
        if re.fullmatch("0*[1-9][0-9]{0,17}", str(alias)):
            return int(alias)
        if alias == "half_head_dim":
            return self._without(name).size("head_dim") // 2
        if alias == "head_dim" and self.get("head_dim") is None:
            sizes = self._without(name)
            return sizes.size("hidden") // sizes.size("heads")
        keys = _SIZE_KEYS.get(str(alias), (str(alias),))
        value = next((self.get(key) for key in keys if self.get(key) is not None), None)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 1 <= value < 2**63 or value % 1:
            raise MappingError(f"config.json must give {keys[0]} as a positive whole number, and gives {value!r}.")
        return int(value)

    def _without(self, alias: str) -> Self:
        """For the sizes from which another is computed, so that aliases cannot lead in a circle."""
        return replace(self, aliases={name: each for name, each in self.aliases.items() if name != alias})

    def holds(self, condition: str | None) -> bool:
        """Whether a rule's `when` is true. It names a flag, perhaps after `not`."""
        if condition is None:
            return True
        wanted = True
        while condition.startswith("not "):
            condition, wanted = condition.removeprefix("not "), not wanted
        return self._is_set(condition) == wanted

    def _is_set(self, condition: str) -> bool:
        if condition == "interleaved_rope":
            # MaxText interleaves for Llama 3.1 and later, which are the models with this RoPE type.
            rope = self.get("rope_parameters") or self.get("rope_scaling")
            is_llama3 = isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) == "llama3"
            return self.rope_order == "interleaved" if self.rope_order else is_llama3
        if condition == "equal_kv_heads":
            return self.size("heads") == self.size("kv_heads")
        return bool(self.get(condition))
