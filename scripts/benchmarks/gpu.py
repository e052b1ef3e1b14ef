"""GPT-2 124M and Llama 1B on one GPU, with random weights and no downloads.

Without a GPU it rehearses the same commands on shrunken models.
"""

import dataclasses
import functools
import random
import sys

from harness import Bench, execute, write_lines
from inference import decoded, transformers_settings
from training import SHAPES, SIZES, synthetic, torch_settings

GPT2 = dict(zip(SIZES, SHAPES["gpt2"][0], strict=True)) | {"batch_size": 32}
LLAMA = dict(zip(SIZES, (16, 32, 2048, 2048, 4, 128_256), strict=True))
LLAMA |= {"num_kv_heads": 8, "mlp_dim": 8192}
LLAMA_BLOCKS = {"positions": "rope", "norm": "rms", "activation": "silu", "gated_mlp": True}
SHRUNKEN = {
    "num_layers": 1,
    "num_heads": 8,
    "model_dim": 64,
    "seq_len": 512,
    "batch_size": 1,
    "vocab_size": 300,
}


def gpu(bench: Bench) -> None:
    backend = execute(sys.executable, "-c", "import jax; print(jax.default_backend())").output
    has_gpu = backend.strip() == "gpu"
    bench = dataclasses.replace(bench, rounds=1, peer_dtypes=["bfloat16" if has_gpu else "float32"])
    gpt2, llama = (shape | ({} if has_gpu else SHRUNKEN) for shape in (GPT2, LLAMA))
    for name, shape, blocks in (("GPT-2 124M", gpt2, {}), ("Llama 1B", llama, LLAMA_BLOCKS)):
        options = shape | {"warmup": 5, "steps": 20}
        bench.compare(
            f"Training {name}{'' if has_gpu else ', shrunken'}",
            {"meshloop": functools.partial(synthetic, bench, **options, **blocks)},
            torch_settings(bench, ("compiled" if has_gpu else "eager",), **options),
        )

    folder, chance = bench.scratch / "llama", random.Random(0)
    knobs = llama | LLAMA_BLOCKS | {"tokenizer": "byte", "optimizer": "sgd", "beta1": 0}
    _, job = bench.meshloop("--model=lm.Synthetic", **knobs, num_train_steps=0)
    source = f"--restore_checkpoint_dir={job}", f"--output_dir={folder}", "--export_dtype=bfloat16"
    bench.meshloop("--mode=export", "--model=lm.Synthetic", *source)
    rows = [
        {
            "prompt": "".join(chance.choices("abc def", k=chance.randint(16, 256))),
            "max_new_tokens": chance.randint(8, 128),
        }
        for _ in range(256 if has_gpu else 8)
    ]
    path = write_lines(bench.scratch / "requests.jsonl", rows)
    bench.compare(
        f"Decoding {len(rows)} uneven requests",
        {"meshloop": functools.partial(decoded, bench, path, folder)},
        transformers_settings(bench, "decode", [{"batch_size": 64}], model=folder, file=path),
    )
