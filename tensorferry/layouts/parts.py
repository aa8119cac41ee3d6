"""Hugging Face's names and the axis patterns that several layouts share."""

from tensorferry.layouts.table import Rule

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
FINAL_NORM = "model.norm.weight"
UNTIED = "not tie_word_embeddings"

QUERY_AXES = "(heads head_dim) hidden -> hidden heads head_dim"
KEY_VALUE_AXES = "(kv_heads head_dim) hidden -> hidden kv_heads head_dim"
OUT_AXES = "hidden (heads head_dim) -> heads head_dim hidden"
HEAD_AXES = "vocab hidden -> hidden vocab"
ROUTER_AXES = "experts hidden -> hidden experts"


def layer(module: str, leaf: str = "weight") -> str:
    return f"model.layers.{{layer}}.{module}.{leaf}"


def mlp(
    module: str, names: list[str], parts: str = "gate_proj up_proj down_proj", width: str = "mlp"
) -> tuple[Rule, ...]:
    """The gate, up and down projections of `module`, each transposed."""
    up, down = f"{width} hidden -> hidden {width}", f"hidden {width} -> {width} hidden"
    return tuple(
        Rule(layer(f"{module}.{part}"), name, axes)
        for part, name, axes in zip(parts.split(), names, (up, up, down), strict=True)
    )
