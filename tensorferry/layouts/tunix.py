"""Tunix's tables. It stores Hugging Face's values unchanged, so only names and axes differ."""

from tensorferry.layouts import parts
from tensorferry.layouts.parts import EMBEDDING, FINAL_NORM, HEAD, UNTIED, layer
from tensorferry.layouts.table import Rule, Table

_LAYER = "layers/{layer}"
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_EMBEDDING = Rule(EMBEDDING, "embedder/input_embedding", "vocab hidden")

_COMMON = (
    _EMBEDDING,
    Rule(FINAL_NORM, "final_norm/w", "hidden"),
    Rule(HEAD, "lm_head/w", parts.HEAD_AXES, when=UNTIED),
    Rule(layer("input_layernorm"), f"{_LAYER}/input_layernorm/w", "hidden"),
    Rule(layer("post_attention_layernorm"), f"{_LAYER}/post_attention_layernorm/w", "hidden"),
    Rule(layer("self_attn.q_proj"), f"{_LAYER}/attn/q_proj/w", parts.QUERY_AXES),
    Rule(layer("self_attn.k_proj"), f"{_LAYER}/attn/k_proj/w", parts.KEY_VALUE_AXES),
    Rule(layer("self_attn.v_proj"), f"{_LAYER}/attn/v_proj/w", parts.KEY_VALUE_AXES),
    Rule(layer("self_attn.o_proj"), f"{_LAYER}/attn/o_proj/w", parts.OUT_AXES),
)
_MLP = parts.mlp("mlp", [f"{_LAYER}/mlp/{name}/kernel" for name in _PROJECTIONS])
_EXPERTS = (
    Rule(layer("mlp.gate"), f"{_LAYER}/mlp/router/kernel", parts.ROUTER_AXES),
    *parts.mlp("mlp.experts.{expert}", [f"{_LAYER}/mlp/{name}" for name in _PROJECTIONS], width="expert_mlp"),
)
_BIASES = (
    Rule(layer("self_attn.q_proj", "bias"), f"{_LAYER}/attn/q_bias", "(heads head_dim)"),
    Rule(layer("self_attn.k_proj", "bias"), f"{_LAYER}/attn/k_bias", "(kv_heads head_dim)"),
    Rule(layer("self_attn.v_proj", "bias"), f"{_LAYER}/attn/v_bias", "(kv_heads head_dim)"),
)


def _head_norms(query: str, key: str) -> tuple[Rule, ...]:
    return (
        Rule(layer("self_attn.q_norm"), f"{_LAYER}/attn/{query}", "head_dim"),
        Rule(layer("self_attn.k_norm"), f"{_LAYER}/attn/{key}", "head_dim"),
    )


def _gemma(post_attention_norm: str) -> tuple[Rule, ...]:
    heads_first = "({0} head_dim) hidden -> {0} hidden head_dim"
    query, key_value = heads_first.format("heads"), heads_first.format("kv_heads")
    return (
        _EMBEDDING,
        Rule(FINAL_NORM, "final_norm/scale", "hidden"),
        Rule(layer("input_layernorm"), f"{_LAYER}/pre_attention_norm/scale", "hidden"),
        Rule(layer("post_attention_layernorm"), f"{_LAYER}/{post_attention_norm}/scale", "hidden"),
        Rule(layer("pre_feedforward_layernorm"), f"{_LAYER}/pre_ffw_norm/scale", "hidden"),
        Rule(layer("post_feedforward_layernorm"), f"{_LAYER}/post_ffw_norm/scale", "hidden"),
        Rule(layer("self_attn.q_proj"), f"{_LAYER}/attn/q_einsum/w", query, when="not equal_kv_heads"),
        *(
            Rule(layer(f"self_attn.{p}_proj"), f"{_LAYER}/attn/kv_einsum/w", key_value, when="not equal_kv_heads")
            for p in "kv"
        ),
        *(
            Rule(layer(f"self_attn.{p}_proj"), f"{_LAYER}/attn/qkv_einsum/w", query, when="equal_kv_heads")
            for p in "qkv"
        ),
        Rule(layer("self_attn.o_proj"), f"{_LAYER}/attn/attn_vec_einsum/w", parts.OUT_AXES),
        *_MLP,
    )


TABLES = {
    "llama": Table((*_COMMON, *_MLP)),
    "qwen2": Table((*_COMMON, *_BIASES, *_MLP)),
    "qwen3": Table((*_COMMON, *_head_norms("q_norm/w", "k_norm/w"), *_MLP)),
    "qwen3_moe": Table((*_COMMON, *_head_norms("q_norm/w", "k_norm/w"), *_EXPERTS)),
    "gemma2": Table(_gemma("post_attn_norm"), vocab_sizes={256000: 256128}, pads_vocab=True),
    "gemma3_text": Table(
        (*_gemma("post_attention_norm"), *_head_norms("_query_norm/scale", "_key_norm/scale")),
        vocab_sizes={262208: 262144},
    ),
}
