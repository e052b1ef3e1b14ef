"""Export and import without Transformers. test_transformers.py checks both against it."""

import json
import pathlib
import shutil

import numpy as np
import pytest
import safetensors.numpy
from meshloop.configs import hf
from meshloop.trainer.hub import export
from support import Tiny, records, write_lines

import meshloop
from meshloop import UserError

GPT2_BLOCKS = {
    "positions": "learned",
    "norm": "layer",
    "gated_mlp": False,
    "qk_norm": False,
    "num_kv_heads": None,
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    meshloop.train_and_evaluate(Tiny(num_train_steps=0), folder / "job")
    meshloop.export(Tiny, folder / "job", output_dir=folder / "model")
    return folder / "model"


@pytest.fixture
def folder(exported):
    return shutil.copytree(exported, pathlib.Path("model"))


@pytest.mark.parametrize(
    "knobs", [{"lora_rank": 2, "tie_embeddings": False}, GPT2_BLOCKS], ids=["qwen3", "gpt2"]
)
def test_an_export_scores_as_its_checkpoint_does(knobs, monkeypatch):
    monkeypatch.setattr(export, "_SHARD_BYTES", 20_000)
    data = write_lines("a.jsonl", [{"text": "some text é"}, {"prompt": "a", "completion": " b"}])
    meshloop.train_and_evaluate(
        Tiny(eval_files=data, init_std=0.2, **knobs), "job", eval_on_test=True
    )
    meshloop.export(Tiny, "job", output_dir="model")
    assert len(list(pathlib.Path("model").glob("model-*.safetensors"))) > 1
    imported = hf.Pretrained(
        pretrained="model", eval_files=data, dtype="float32", mesh={"fsdp": 2, "tensor": 2}
    )
    meshloop.evaluate(imported, "imported")
    for ours, theirs in zip(records("job", "eval", 6), records("imported", "eval", 0), strict=True):
        assert theirs == pytest.approx(ours, abs=1e-5)
    with pytest.raises(UserError, match="not empty"):
        meshloop.export(Tiny, "job", output_dir="model")


def test_a_fine_tuned_job_no_longer_needs_its_source(folder):
    data = write_lines("a.jsonl", [{"prompt": "a", "completion": " b"}])
    knobs = {"train_files": data, "eval_files": data, "num_train_steps": 2, "dtype": "bfloat16"}
    result = meshloop.train_and_evaluate(
        hf.Finetune(pretrained=folder, **knobs), "job", eval_on_test=True
    )
    shutil.rmtree(folder)
    shutil.rmtree("job/summaries")
    assert meshloop.evaluate("hf.Finetune", "job")["validation"] == [result["eval_validation"]]
    with pytest.raises(UserError, match="pretrained was"):
        meshloop.train_and_evaluate(hf.Finetune(pretrained="other/model"), "job")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"model_type": "gemma"}, "implements gpt2, llama"),
        ({"rope_parameters": {"rope_type": "proportional"}}, "RoPE scaling to 'proportional'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE scaling to 'dynamic'"),
        ({"hidden_act": "mish"}, "activation to 'mish'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "llama"}, "has unused tensors.*k_norm"),
        ({"num_hidden_layers": 2}, "lacks tensors"),
        ({"intermediate_size": 8}, r"gate_proj.weight is F32\[32, 16\]"),
        ({"vocab_size": 100}, "do not match"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused(folder, change, complaint):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(UserError, match=complaint):
        meshloop.Predictor("hf.Pretrained", pretrained=folder)


def test_tied_embeddings_that_differ_and_pickled_weights_are_refused(folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    safetensors.numpy.save_file(
        tensors | {"lm_head.weight": np.zeros((257, 16), np.float32)}, folder / "model.safetensors"
    )
    with pytest.raises(UserError, match="ties its embeddings"):
        meshloop.Predictor("hf.Pretrained", pretrained=folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="no pickled weights"):
        meshloop.Predictor("hf.Pretrained", pretrained=folder)
