"""One table for each family of transformers models. Import reads it one way and export the other."""

import dataclasses
from typing import Any

from jaxgpt.config import Model, RmsNorm, Rotary, SwiGlu
from jaxgpt.config.schema import MultiHead


@dataclasses.dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    base: Model  # the options that every model of the family has
    fields: dict[str, tuple[str, Any]]  # their field: the options that it sets, and its value where it is left out
    fixed: dict[str, Any]  # their fields of which only this value is implemented
    inert: set[str]  # their fields that change no output of a language model
    prefix: str  # of all tensors but the head; older files leave it out
    layers: str
    modules: dict[str, str]  # their module: ours, or several of ours that they join
    layer_modules: dict[str, str]
    transposed: bool  # their matrices are [out, in]
    buffers: tuple[str, ...]  # the endings of stored tensors that are not weights
    whole_heads: bool = True  # the heads must divide the width, even where their size is given


# The names of an option's values, where they differ. Export takes the first that fits.
VALUES = {
    "activation_function": {
        "gelu_new": "gelu_tanh",
        "gelu_pytorch_tanh": "gelu_tanh",
        "gelu": "gelu",
        "quick_gelu": "gelu_sigmoid",
        "relu": "relu",
    }
}

# Labels, notes of origin, and settings of other programs. Token ids are read with the tokenizer.
INERT = {
    "architectures", "model_type", "transformers_version", "dtype", "torch_dtype", "use_cache", "id2label", "label2id",
    "problem_type", "task_specific_params", "bos_token_id", "eos_token_id", "pad_token_id", "gradient_checkpointing",
    "output_attentions", "output_hidden_states", "output_past", "return_dict", "chunk_size_feed_forward",
    "transformers.js_config", "unsloth_version", "unsloth_fixed", "tokenizer_class", "torchscript",
    "use_bfloat16", "tf_legacy_loss", "is_decoder", "max_length", "min_length", "do_sample", "early_stopping",
    "num_beams", "num_beam_groups", "diversity_penalty", "temperature", "top_k", "top_p", "typical_p",
    "repetition_penalty", "length_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size",
    "num_return_sequences", "output_scores", "return_dict_in_generate", "remove_invalid_values",
}  # fmt: skip
_DECODER_ONLY = {
    "is_encoder_decoder": False,
    "tie_encoder_decoder": False,
    "add_cross_attention": False,
    "pruned_heads": {},
}

GPT2 = Family(
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    base=Model(),
    fields={
        "vocab_size": ("vocab", 50257),
        "n_layer": ("layers", 12),
        "n_embd": ("width", 768),
        "n_head": ("heads", 12),
        "n_positions": ("context", 1024),
        "n_inner": ("mlp.width", None),
        "activation_function": ("mlp.activation", "gelu_new"),
        "layer_norm_epsilon": ("norm.epsilon", 1e-5),
        "tie_word_embeddings": ("tied", True),
        "initializer_range": ("init_std", 0.02),
        "embd_pdrop": ("dropout", 0.1),
        "resid_pdrop": ("dropout", 0.1),
        "attn_pdrop": ("attention.dropout", 0.1),
    },
    fixed=_DECODER_ONLY | {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    inert={
        "n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn", "summary_type", "summary_use_proj",
        "summary_activation", "summary_proj_to_labels", "summary_first_dropout",
    },
    prefix="transformer.",
    layers="h",
    modules={"wte": "tokens", "wpe": "positions.table", "ln_f": "final_norm"},
    layer_modules={
        "ln_1": "attention_norm",
        "attn.c_attn": "attention.query attention.key attention.value",
        "attn.c_proj": "attention.out",
        "ln_2": "mlp_norm",
        "mlp.c_fc": "mlp.up",
        "mlp.c_proj": "mlp.down",
    },
    transposed=False,
    buffers=(".attn.bias", ".attn.masked_bias"),
)  # fmt: skip

_LLAMA_FIELDS: dict[str, tuple[str, Any]] = {
    "vocab_size": ("vocab", 32000),
    "num_hidden_layers": ("layers", 32),
    "hidden_size": ("width", 4096),
    "num_attention_heads": ("heads", 32),
    "max_position_embeddings": ("context", 2048),
    "num_key_value_heads": ("attention.key_heads", None),
    "head_dim": ("attention.head_size", None),
    "intermediate_size": ("mlp.width", 11008),
    "rms_norm_eps": ("norm.epsilon", 1e-6),
    "tie_word_embeddings": ("tied", False),
    "initializer_range": ("init_std", 0.02),
    "attention_dropout": ("attention.dropout", 0.0),
    "rope_theta": ("positions.base", 10_000.0),
    "rope_scaling.factor": ("positions.stretch", 1.0),
    "rope_scaling.low_freq_factor": ("positions.low_turns", 1.0),
    "rope_scaling.high_freq_factor": ("positions.high_turns", 4.0),
    "rope_scaling.original_max_position_embeddings": ("positions.original_context", 8192),
}
_ATTENTION_BIAS = {"attention_bias": ("attention.qkv_bias attention.out_bias", False)}

LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    base=Model(norm=RmsNorm(), positions=Rotary(), mlp=SwiGlu(), bias=False),
    fields=_LLAMA_FIELDS | _ATTENTION_BIAS | {"mlp_bias": ("bias", False)},
    fixed=_DECODER_ONLY | {"hidden_act": "silu", "rope_interleaved": False, "partial_rotary_factor": 1.0},
    inert={"pretraining_tp", "is_llama_config"},
    prefix="model.",
    layers="layers",
    modules={"embed_tokens": "tokens", "norm": "final_norm"},
    layer_modules={
        "input_layernorm": "attention_norm",
        "self_attn.q_proj": "attention.query",
        "self_attn.k_proj": "attention.key",
        "self_attn.v_proj": "attention.value",
        "self_attn.o_proj": "attention.out",
        "self_attn.q_norm": "attention.query_norm",
        "self_attn.k_norm": "attention.key_norm",
        "post_attention_layernorm": "mlp_norm",
        "mlp.gate_proj": "mlp.gate",
        "mlp.up_proj": "mlp.up",
        "mlp.down_proj": "mlp.down",
    },
    transposed=True,
    buffers=(".rotary_emb.inv_freq",),
)

QWEN2 = dataclasses.replace(
    LLAMA,
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    base=dataclasses.replace(LLAMA.base, attention=MultiHead(qkv_bias=True)),
    fields=_LLAMA_FIELDS
    | {
        "vocab_size": ("vocab", 151936),
        "max_position_embeddings": ("context", 32768),
        "num_key_value_heads": ("attention.key_heads", 32),
        "intermediate_size": ("mlp.width", 22016),
    },
    fixed=LLAMA.fixed | {"use_sliding_window": False, "use_mrope": False, "layer_types": "full_attention"},
    inert={"sliding_window", "max_window_layers"},  # without use_sliding_window
    whole_heads=False,
)

QWEN3 = dataclasses.replace(
    QWEN2,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    base=dataclasses.replace(LLAMA.base, attention=MultiHead(qk_norm=True)),
    fields=QWEN2.fields | _ATTENTION_BIAS | {"head_dim": ("attention.head_size", 128)},
)

FAMILIES = {family.model_type: family for family in (GPT2, LLAMA, QWEN2, QWEN3)}
