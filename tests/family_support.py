"""A tiny config for each family, with every setting that bears on the result off its default."""

import json
import pathlib

import flax.linen as nn
import jax
import numpy as np
from meshloop.trainer.models.config import DecoderConfig, _built
from meshloop.trainer.models.families import table
from meshloop.trainer.tasks.task import Task

ORIGINAL = 24
"""The context from which the scaled kinds of RoPE start."""
LOCAL, GLOBAL = "sliding_attention", "full_attention"
BASE = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
BASE |= {"num_attention_heads": 4, "max_position_embeddings": 192}
BASE |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
LLAMA = BASE | {"num_key_value_heads": 2, "rms_norm_eps": 0.01}
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 8.0, "beta_fast": 3.0, "beta_slow": 0.5}
YARN |= {"original_max_position_embeddings": ORIGINAL}
GEMMA = LLAMA | {"head_dim": 24, "query_pre_attn_scalar": 7, "sliding_window": 9}
GEMMA |= {"attention_bias": True, "num_hidden_layers": 3, "layer_types": [LOCAL, LOCAL, GLOBAL]}
GEMMA3 = GEMMA | {
    "rope_parameters": {LOCAL: {"rope_type": "default", "rope_theta": 50.0}, GLOBAL: YARN}
}
DEEPSEEK = LLAMA | {"num_key_value_heads": 4, "moe_intermediate_size": 32, "kv_lora_rank": 20}
DEEPSEEK |= {"qk_rope_head_dim": 12, "qk_nope_head_dim": 16, "v_head_dim": 8, "q_lora_rank": 24}
DEEPSEEK |= {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
DEEPSEEK |= {"n_shared_experts": 2, "first_k_dense_replace": 1, "routed_scaling_factor": 1.7}


def long_rope(channels):
    return {
        "rope_type": "longrope",
        "rope_theta": 500.0,
        "original_max_position_embeddings": ORIGINAL,
        "short_factor": np.linspace(1.1, 2, channels // 2).tolist(),
        "long_factor": np.linspace(1.5, 9, channels // 2).tolist(),
    }


CONFIGS = {
    "llama_longrope": LLAMA | {"model_type": "llama", "rope_parameters": long_rope(16)},
    "mistral_mixed": LLAMA
    | {
        "model_type": "mistral",
        "head_dim": 16,
        "sliding_window": 9,
        "layer_types": [LOCAL, GLOBAL],
    },
    "qwen2_yarn": LLAMA
    | {"model_type": "qwen2", "rope_parameters": YARN | {"attention_factor": 1.4}}
    | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "phi3": LLAMA
    | {
        "model_type": "phi3",
        "sliding_window": 30,
        "hidden_act": "gelu",
        "tie_word_embeddings": True,
    }
    | {"original_max_position_embeddings": ORIGINAL}
    | {"rope_parameters": long_rope(12) | {"partial_rotary_factor": 0.75}},
    "olmo2": LLAMA
    | {"model_type": "olmo2", "attention_bias": True, "head_dim": 24, "hidden_act": "relu"}
    | {"rope_parameters": YARN, "tie_word_embeddings": True},
    "smollm3": LLAMA
    | {"model_type": "smollm3", "num_hidden_layers": 3, "no_rope_layers": [1, 0, 1]}
    | {"use_sliding_window": True, "sliding_window": 9, "attention_bias": True, "mlp_bias": True}
    | {"rope_parameters": YARN, "tie_word_embeddings": False, "hidden_act": "gelu"},
    "gpt_neox": BASE
    | {"model_type": "gpt_neox", "hidden_act": "gelu_fast", "layer_norm_eps": 0.01}
    | {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}},
    "gpt_neox_serial": BASE
    | {"model_type": "gpt_neox", "use_parallel_residual": False, "attention_bias": False}
    | {"rotary_pct": 0.75, "rotary_emb_base": 200, "tie_word_embeddings": True},
    "gemma2": GEMMA
    | {"model_type": "gemma2", "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0}
    | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 400.0}},
    "gemma3_text": GEMMA3
    | {"model_type": "gemma3_text", "final_logit_softcapping": 3.0, "hidden_activation": "silu"}
    | {"tie_word_embeddings": False},
    # Its experts are as wide as the model, as the published ones are, so a transpose would fit.
    "gpt_oss": LLAMA
    | {"model_type": "gpt_oss", "intermediate_size": 64, "head_dim": 24, "sliding_window": 9}
    | {"num_local_experts": 6, "num_experts_per_tok": 3, "swiglu_alpha": 1.3, "swiglu_limit": 0.9}
    | {"layer_types": [GLOBAL, LOCAL], "rope_parameters": YARN | {"truncate": False}},
    "deepseek_v3": DEEPSEEK
    | {"model_type": "deepseek_v3", "attention_bias": True}
    | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}},
    "deepseek_v3_plain": DEEPSEEK
    | {"model_type": "deepseek_v3", "q_lora_rank": None, "rope_interleave": False}
    | {"norm_topk_prob": False, "first_k_dense_replace": 0, "hidden_act": "gelu"}
    | {"tie_word_embeddings": True},
}


def write_config(config, name="model"):
    folder = pathlib.Path(name).absolute()
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def random_family_decoder(config, **settings):
    """With noise on every weight, those that start at zero or one too."""
    family = table.get_family(config["model_type"])
    arch = table.architecture_of(table.resolve(config))
    blocks = [_built(family.block_config(arch, index)) for index in range(arch.num_layers)]
    model = family.decoder(DecoderConfig(architecture=arch, blocks=blocks, **settings))
    task = Task(model=model)
    shapes = jax.eval_shape(
        lambda: nn.unbox(task.init_params(jax.random.key(0), model.example_batch()))
    )
    chance = np.random.default_rng(0)

    def draw(path, x):
        is_gain = path[-1].key == "scale" and not arch.norm_scale_offset
        return np.float32(chance.normal(is_gain, 0.15, x.shape))

    return model, jax.tree.map_with_path(draw, shapes)


def save_with_transformers(config, name="original", dtype="float32"):
    import torch
    import transformers

    torch.manual_seed(0)
    written = transformers.AutoConfig.from_pretrained(write_config(config, name))
    model = transformers.AutoModelForCausalLM.from_config(written)
    buffers = [x for key, x in model.named_buffers() if key.endswith("correction_bias")]
    for weight in (*model.parameters(), *buffers):
        weight.data += (0.3 if weight.ndim == 1 else 0.1) * torch.randn_like(weight)
    model.to(getattr(torch, dtype)).save_pretrained(name)
    write_config(config, name)  # In its own words, which may be those of an older schema.
    return pathlib.Path(name).absolute()


def _sizes(width, inner, layers, heads, kv_heads, vocabulary, context):
    keys = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    keys += "num_key_value_heads", "vocab_size", "max_position_embeddings"
    return dict(
        zip(keys, (width, inner, layers, heads, kv_heads, vocabulary, context), strict=True)
    )


_DEEPSEEK_YARN = {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0}
LARGEST = {
    "phi3": _sizes(5120, 17920, 40, 40, 10, 32064, 131_072)
    | {"original_max_position_embeddings": 4096, "sliding_window": 131_072}
    | {"rope_scaling": {"type": "su", "short_factor": [1.0] * 64, "long_factor": [2.0] * 64}},
    "olmo2": _sizes(5120, 27648, 64, 40, 8, 100_352, 4096),
    "smollm3": _sizes(2048, 11008, 36, 16, 4, 128_256, 65_536),
    "gpt_neox": _sizes(6144, 24576, 44, 64, 64, 50432, 2048) | {"hidden_act": "gelu_fast"},
    "gemma2": _sizes(4608, 36864, 46, 32, 16, 256_000, 8192)
    | {"head_dim": 128, "query_pre_attn_scalar": 144},
    "gemma3_text": _sizes(5376, 21504, 62, 32, 16, 262_208, 131_072)
    | {"head_dim": 128, "query_pre_attn_scalar": 168, "sliding_window": 1024}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gpt_oss": _sizes(2880, 2880, 36, 64, 8, 201_088, 131_072)
    | {"quantization_config": {"quant_method": "mxfp4"}},
    "deepseek_v3": _sizes(7168, 18432, 61, 128, 128, 129_280, 163_840)
    | {"rope_scaling": _DEEPSEEK_YARN | {"original_max_position_embeddings": 4096}}
    | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
}
"""The sizes of each family's largest model. For the rest, Transformers' defaults are theirs."""
