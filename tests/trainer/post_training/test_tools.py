"""The other modes, on each kind of post-training."""

import pytest
from hub_support import edit_json, write_model
from meshloop.configs import hf
from post_training_support import (
    ONE_SGD_STEP,
    Lower,
    assert_close_weights,
    pair_rows,
    weights_of,
    write_prompts,
)
from support import losses, write_lines

import meshloop


@pytest.fixture(params=["dpo", "grpo", "distill", "classifier", "reward"])
def experiment(request):
    pairs, base = pair_rows(24), {"pretrained": str(write_model()), "seq_len": 64}
    texts = [{"text": x[side], "label": side} for x in pairs for side in ("chosen", "rejected")]
    pairs, texts = write_lines("pairs.jsonl", pairs), write_lines("texts.jsonl", texts)
    teacher = str(write_model("teacher", std=0.3))
    kind, knobs = {
        "dpo": (hf.DPO, {"train_files": pairs}),
        "grpo": (Lower, {"train_files": write_prompts(), "kl_weight": 0.1}),
        "distill": (hf.Distill, {"train_files": texts, "teacher": teacher}),
        "classifier": (hf.Classifier, {"train_files": texts}),
        "reward": (hf.RewardModel, {"train_files": pairs, "lora_rank": 2}),
    }[request.param]
    return kind(**base, **knobs)


def test_preview_and_inspect(experiment):
    found = meshloop.preview(experiment)["datasets"]["train"]
    assert found["rows"] in (8, 24, 48) and found["examples"][0]["text"]
    assert meshloop.inspect(experiment, accelerator="h100")["fits"] == {"h100": True}


@pytest.mark.extended
def test_the_step_lowers_for_a_tpu_with_fused_attention(experiment):
    for folder in ("model", "teacher"):  # No weight is read, and the kernel needs large heads.
        edit_json(f"{folder}/config.json", head_dim=128)
    experiment.dtype = "bfloat16"
    facts = meshloop.inspect(experiment, accelerator="tpu-v5p", num_devices=4, compile=True)
    assert facts["custom_calls"]["tpu_custom_call"] >= 2


@pytest.mark.extended
@pytest.mark.long
def test_verify(experiment):
    assert "a resume is exact" in meshloop.verify(experiment)


@pytest.mark.extended
@pytest.mark.parametrize("experiment", ["distill", "classifier", "reward"], indirect=True)
def test_a_step_does_not_depend_on_how_it_is_split(experiment):
    """A student's `batch_size` counts packed rows, so its packing stays as it is."""
    setups = {
        "plain": {},
        "pmap": {"mesh": None, "packing": isinstance(experiment, hf.Distill)},
        "sharded": {"mesh": {"fsdp": 2, "tensor": 2}, "microbatches": 2},
    }
    for job, setup in setups.items():
        knobs = ONE_SGD_STEP | {"learning_rate": 0.1} | setup
        meshloop.train_and_evaluate(experiment.with_knobs(**knobs), job_log_dir=job)
        assert losses(job) == pytest.approx(losses("plain"), abs=1e-5)
        assert_close_weights(weights_of(job, 1), weights_of("plain", 1))
