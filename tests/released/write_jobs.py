"""Wrote format_1.tar.xz, run with the released code: commit 09f4afc on Python 3.11, jax 0.10.2.

python write_jobs.py /srv/jobs && tar -C /srv/jobs -cJf format_1.tar.xz .
"""

import json
import os
import pathlib
import sys

import tokenizers
from meshloop.configs import hf, lm
from tokenizers import decoders, models, normalizers, processors

import meshloop

SIZES = {"num_layers": 1, "model_dim": 16, "mlp_dim": 16, "num_heads": 2, "seq_len": 32}
RUN = {"batch_size": 4, "num_train_steps": 6, "save_interval_steps": 3, "warmup_steps": 1}
RUN |= {"summary_interval_steps": 1, "eval_interval_steps": 3, "dtype": "float32"}
RUN |= {"max_new_tokens": 6, "temperature": 0, "prompts": ["the tide", " a boat"]}
TEXT = {"train_files": "train.txt", "eval_files": "test.txt"}


def write_tokenizer(folder):
    """Llama 2's form, which Transformers reads otherwise than its tokenizer.json says."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", "t", "h", "▁t"]
    vocabulary = {piece: n for n, piece in enumerate(pieces)}
    core = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "t")], byte_fallback=True))
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    core.add_special_tokens(pieces[:3])
    os.mkdir(folder)
    core.save(f"{folder}/tokenizer.json")
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "eos_token": "</s>"}
    pathlib.Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))


def main():
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    pathlib.Path("train.txt").write_text("".join(f"the tide turns at {n}. " for n in range(60)))
    pathlib.Path("test.txt").write_text(" the boat sails at 7.</s>\nthe tide turns at 8.")
    write_tokenizer("tokenizer")
    both = {"eval_on_test": True, "decode_during_train": True}
    meshloop.train_and_evaluate(lm.Quickstart(**SIZES, **RUN), "pydoc", **both)
    for folder in ("bytes", "project [v2]", "back\\slash"):
        experiment = lm.Quickstart(**SIZES, **RUN, **TEXT, save_best=True)
        meshloop.train_and_evaluate(experiment, folder, **both)
    kinds = {
        "experts": {"num_experts": 3},
        "averaged": {"ema_decay": 0.9, "optimizer": "adamw", "dropout": 0.1},
        "frozen": {"freeze": ["^embedding", "query"], "optimizer": "sgd"},
        "adafactor": {"optimizer": "adafactor", "prefix_length": 2},
    }
    for folder, knobs in kinds.items():
        meshloop.train_and_evaluate(lm.Quickstart(**SIZES, **RUN, **TEXT, **knobs), folder, **both)
    base = lm.Quickstart(**SIZES, **RUN, **TEXT, tokenizer="tokenizer", qk_norm=False)
    meshloop.train_and_evaluate(base, "../base_job")
    meshloop.export(base, "../base_job", output_dir="../base")
    tuned = hf.Finetune(**RUN, **TEXT, pretrained="../base", lora_rank=2, seq_len=32)
    meshloop.train_and_evaluate(tuned, "tuned", **both)


if __name__ == "__main__":
    main()
