"""Language models trained from scratch."""

import fiddle as fdl

from ..registry import register
from ..trainer.data.text.synthetic import RandomTokens
from .language_model import FromScratch, LlamaBlocks


@register
class Quickstart(LlamaBlocks):
    """A small byte-level model on the language reference that ships with Python. No download."""

    train_files = "pydoc:train"
    eval_files = "pydoc:validation"
    prompts = ["The function ", "When an exception "]
    temperature = 0.7

    seq_len = 128
    num_layers = 3
    model_dim = 128
    mlp_dim = 320
    qk_norm = True
    zero_init_outputs = True

    batch_size = 8
    num_train_steps = 250
    optimizer = "muon"
    learning_rate = 8e-3
    schedule = "wsd"
    warmup_steps = 10
    final_lr_fraction = 0.0
    save_interval_steps = 100
    summary_interval_steps = 20
    max_new_tokens = 100


@register
class TinyMoE(Quickstart):
    """Quickstart with eight experts in each block, of which a token takes two."""

    num_layers = 4
    num_experts = 8
    mlp_dim = 128


@register
class CharGPT(FromScratch):
    """nanoGPT's CPU recipe, on the characters of train_files and eval_files."""

    tokenizer = "char"
    prompts = ["\n"]
    temperature = 0.8
    max_new_tokens = 63

    seq_len = 64
    num_layers = 4
    num_heads = 4
    model_dim = 128

    batch_size = 12
    num_train_steps = 2000
    learning_rate = 1e-3
    warmup_steps = 100
    save_interval_steps = 500


@register
class CharSpeedrun(CharGPT):
    """CharGPT's data and context, with the recipe that reaches a loss of 1.88 soonest."""

    num_layers = 2
    model_dim = 64
    init_std = 0.05
    positions = "rope"
    norm = "rms"
    activation = "relu2"
    qk_norm = True
    zero_init_outputs = True

    batch_size = 16
    num_train_steps = 390
    optimizer = "muon"
    learning_rate = 1.4e-2
    beta1 = 0.8
    schedule = "wsd"
    warmup_steps = 5
    final_lr_fraction = 0.0
    weight_decay = 0.0


@register
class Synthetic(FromScratch):
    """GPT-2 blocks on fresh random tokens, for benchmarks."""

    tokenizer = None
    vocab_size = 65
    seq_len = 64
    batch_size = 12
    num_train_steps = 200
    summary_interval_steps = 10

    def datasets(self) -> list[fdl.Config]:
        sizes = {
            "batch_size": self.batch_size,
            "seq_len": self.seq_len,
            "vocab_size": self.vocab_size,
        }
        return [
            fdl.Config(
                RandomTokens, name=name, is_training=name == "train", seed=self.seed, **sizes
            )
            for name in ("train", "validation")
        ]

    def decoder_datasets(self) -> list[fdl.Config]:
        return []


@register
class GPT2Small(FromScratch):
    """GPT-2 124M, pretrained on train_files with half a million tokens a step."""

    tokenizer = "openai-community/gpt2"
    vocab_size = 50_257
    seq_len = 1024
    num_layers = 12
    num_heads = 12
    model_dim = 768
    use_bias = True

    batch_size = 512
    num_train_steps = 20_000
    learning_rate = 6e-4
    schedule = "wsd"
    warmup_steps = 700
    final_lr_fraction = 0.0
    beta2 = 0.95


@register
class Llama1B(LlamaBlocks):
    """Llama 3.2 1B's architecture, pretrained on train_files. Its tokenizer is gated on the hub."""

    tokenizer = "meta-llama/Llama-3.2-1B"
    vocab_size = 128_256
    token_dtype = "uint32"
    seq_len = 2048
    num_layers = 16
    num_heads = 32
    num_kv_heads = 8
    model_dim = 2048
    mlp_dim = 8192
    rope_theta = 500_000.0
    rope_factor = 32.0
    rope_original_context = 8192

    batch_size = 512
    num_train_steps = 25_000
    learning_rate = 4e-4
    schedule = "wsd"
    warmup_steps = 1000
    final_lr_fraction = 0.0
    beta2 = 0.95


@register
class Llama8B(Llama1B):
    """Llama 3.1 8B's architecture, with four million tokens a step."""

    tokenizer = "meta-llama/Llama-3.1-8B"
    seq_len = 8192
    num_layers = 32
    model_dim = 4096
    mlp_dim = 14_336
    rope_factor = 8.0
    tie_embeddings = False

    mesh = {"fsdp": -1}
    num_train_steps = 250_000
    learning_rate = 3e-4
    warmup_steps = 2000


@register
class Llama70B(Llama8B):
    """Llama 3.1 70B's architecture, with four million tokens a step."""

    num_layers = 80
    num_heads = 64
    model_dim = 8192
    mlp_dim = 28_672

    mesh = {"fsdp": -1, "tensor": 8}
    learning_rate = 1.5e-4
