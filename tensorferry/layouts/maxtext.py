"""MaxText's tables, for unscanned layers. Scanning is a separate step that needs no table."""

from tensorferry.layouts import parts
from tensorferry.layouts.parts import EMBEDDING, FINAL_NORM, HEAD, UNTIED, layer
from tensorferry.layouts.table import Factor, Rule, Table

_LAYER = "decoder/layers_{layer}"
_ATTENTION = f"{_LAYER}/self_attention"
_FOLDED_QUERY = Factor("head_dim", -0.5)


def _attention(at: str, query_scale: Factor | float = 1.0) -> tuple[Rule, ...]:
    # With interleaved RoPE, lane 2j of a head is Hugging Face's lane j, and lane 2j + 1 is its lane j + head_dim / 2.
    lanes = "({0} 2 half_head_dim) hidden -> hidden {0} (half_head_dim 2)"
    query, key = (layer("self_attn.q_proj"), f"{at}/query/kernel"), (layer("self_attn.k_proj"), f"{at}/key/kernel")
    return (
        Rule(*query, parts.QUERY_AXES, query_scale, when="not interleaved_rope"),
        Rule(*query, lanes.format("heads"), query_scale, when="interleaved_rope"),
        Rule(*key, parts.KEY_VALUE_AXES, when="not interleaved_rope"),
        Rule(*key, lanes.format("kv_heads"), when="interleaved_rope"),
        Rule(layer("self_attn.v_proj"), f"{at}/value/kernel", parts.KEY_VALUE_AXES),
        Rule(layer("self_attn.o_proj"), f"{at}/out/kernel", parts.OUT_AXES),
    )


def _mlp(at: str) -> tuple[Rule, ...]:
    return parts.mlp("mlp", [f"{at}/{name}/kernel" for name in ("wi_0", "wi_1", "wo")])


def _experts(module: str, names: str, at: str) -> tuple[Rule, ...]:
    stacks = [f"{at}/{name}" for name in ("wi_0", "wi_1", "wo")]
    router = Rule(layer(f"{module}.gate"), f"{at}/gate/kernel", parts.ROUTER_AXES)
    return router, *parts.mlp(f"{module}.experts.{{expert}}", stacks, names, "expert_mlp")


def _head_norms(offset: float = 0.0) -> tuple[Rule, ...]:
    return (
        Rule(layer("self_attn.q_norm"), f"{_ATTENTION}/query_norm/scale", "head_dim", offset=offset),
        Rule(layer("self_attn.k_norm"), f"{_ATTENTION}/key_norm/scale", "head_dim", offset=offset),
    )


def _ends(embedding_scale: Factor | float = 1.0, norm_offset: float = 0.0) -> tuple[Rule, ...]:
    return (
        Rule(EMBEDDING, "token_embedder/embedding", "vocab hidden", embedding_scale),
        Rule(FINAL_NORM, "decoder/decoder_norm/scale", "hidden", offset=norm_offset),
        Rule(HEAD, "decoder/logits_dense/kernel", parts.HEAD_AXES, when=UNTIED),
    )


def _gemma_norms(template: str) -> tuple[Rule, ...]:
    names = {
        "input_layernorm": "pre_self_attention_norm",
        "post_attention_layernorm": "post_self_attention_norm",
        "pre_feedforward_layernorm": "pre_ffw_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    return tuple(Rule(layer(ours), template.replace("*", name), "hidden", offset=1) for ours, name in names.items())


_COMMON = (
    *_ends(),
    Rule(layer("input_layernorm"), f"{_LAYER}/pre_self_attention_layer_norm/scale", "hidden"),
    Rule(layer("post_attention_layernorm"), f"{_LAYER}/post_self_attention_layer_norm/scale", "hidden"),
)
_BIASES = (
    Rule(layer("self_attn.q_proj", "bias"), f"{_ATTENTION}/query/bias", "(heads head_dim) -> heads head_dim"),
    Rule(layer("self_attn.k_proj", "bias"), f"{_ATTENTION}/key/bias", "(kv_heads head_dim) -> kv_heads head_dim"),
    Rule(layer("self_attn.v_proj", "bias"), f"{_ATTENTION}/value/bias", "(kv_heads head_dim) -> kv_heads head_dim"),
)
_LLAMA_ATTENTION = (*_COMMON, *_attention(_ATTENTION, _FOLDED_QUERY))
_QWEN3_ATTENTION = (*_COMMON, *_attention(_ATTENTION), *_head_norms())
_MLP = _mlp(f"{_LAYER}/mlp")

TABLES = {
    "llama": Table((*_LLAMA_ATTENTION, *_MLP)),
    "mistral": Table((*_LLAMA_ATTENTION, *_MLP)),
    "mixtral": Table((*_LLAMA_ATTENTION, *_experts("block_sparse_moe", "w1 w3 w2", f"{_LAYER}/MoeBlock_0"))),
    "qwen2": Table((*_COMMON, *_attention(_ATTENTION), *_BIASES, *_MLP), pads_vocab=True),
    "qwen3": Table((*_QWEN3_ATTENTION, *_MLP), pads_vocab=True),
    "qwen3_moe": Table(
        (*_QWEN3_ATTENTION, *_experts("mlp", "gate_proj up_proj down_proj", f"{_LAYER}/moe_block")), pads_vocab=True
    ),
    "gemma2": Table(
        (
            *_ends(Factor("hidden", 0.5), norm_offset=1),
            *_gemma_norms("decoder/layers_{block}/*_{phase}/scale"),
            # transformers scales by this and not by head_dim. The two differ in the 27B model.
            *_attention("decoder/layers_{block}/self_attention_{phase}", Factor("query_pre_attn_scalar", -0.5)),
            *_mlp("decoder/layers_{block}/mlp_{phase}"),
        ),
        cycle=("local", "global"),
        vocab_sizes={256000: 256128},
        pads_vocab=True,
    ),
    "gemma3_text": Table(
        (
            *_ends(Factor("hidden", 0.5, rounded_to="bfloat16"), norm_offset=1),
            *_gemma_norms(f"{_LAYER}/*/scale"),
            *_attention(_ATTENTION),
            *_head_norms(offset=1),
            *_MLP,
        ),
        vocab_sizes={262208: 262144},
        pads_vocab=True,
    ),
}
