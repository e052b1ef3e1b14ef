"""Narrowing never changes what was learned."""

import ml_dtypes
import numpy as np
import pytest
from hub_support import write_model
from meshloop.configs import hf
from meshloop.trainer.core import hardware
from support import write_lines

import meshloop
from meshloop import UserError

TEXT = "the tide comes in twice a day, " * 4
SMALL = {"mesh": {"fsdp": 2, "tensor": 2}, "seq_len": 128, "batch_size": 2}


def cpu_has(monkeypatch, *features):
    monkeypatch.setattr(hardware, "cpu_features", lambda: frozenset(features))


def dtype_of(*arguments, **knobs):
    return meshloop.InferenceRunner(*arguments, **knobs).model.config.dtype


@pytest.mark.parametrize(
    ("stored", "run"),
    [(np.float32, "float32"), (np.float16, "float32"), (ml_dtypes.bfloat16, "bfloat16")],
)
def test_auto_does_not_narrow_a_published_model(stored, run, monkeypatch):
    cpu_has(monkeypatch, "avx512_bf16")
    assert dtype_of("hf.Pretrained", pretrained=write_model(dtype=stored)) == run


@pytest.mark.parametrize(("features", "dtype"), [((), "float32"), (("amx_bf16",), "bfloat16")])
def test_a_checkpoint_runs_in_the_dtype_that_it_trained_in(features, dtype, monkeypatch):
    cpu_has(monkeypatch, *features)
    data = write_lines("a.jsonl", [{"text": TEXT}])
    experiment = hf.Finetune(pretrained=write_model(), train_files=data, num_train_steps=0)
    meshloop.train_and_evaluate(experiment, "job")
    cpu_has(monkeypatch, *{"amx_bf16"} - set(features))
    assert dtype_of("hf.Finetune", "job") == dtype


@pytest.mark.extended
def test_an_update_below_bfloat16s_step_survives_the_engine_and_is_not_exported_so(monkeypatch):
    cpu_has(monkeypatch, "avx512_bf16")
    data = write_lines("a.jsonl", [{"text": TEXT}])
    knobs = {"lora_rank": 2, "num_train_steps": 2, "warmup_steps": 0, "learning_rate": 1e-3}
    base = {"pretrained": write_model(dtype=ml_dtypes.bfloat16), "eval_files": data, **SMALL}
    tuned = hf.Finetune(train_files=data, **knobs, **base)
    after = meshloop.train_and_evaluate(tuned, "job", eval_on_test=True)["eval_validation"]["loss"]
    before = meshloop.evaluate(hf.Pretrained(**base), "base")["validation"][0]["loss"]
    for weight_dtype in ("auto", "float32"):
        predictor = meshloop.Predictor(tuned, "job", weight_dtype=weight_dtype)
        [row] = predictor.generate([TEXT], max_new_tokens=0, prompt_logprobs=True)
        assert before + np.mean(row["prompt_logprobs"][1:]) > 0.95 * (before - after) > 0
    with pytest.raises(UserError, match=r"\d+% of the LoRA update survives"):
        meshloop.export(tuned, "job", output_dir="out", export_dtype="bfloat16")
