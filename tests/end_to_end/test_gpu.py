"""Whole jobs on this machine's GPU, with default settings, against the CPU and each other."""

import jax
import numpy as np
import pytest
from support import arrays, assert_same_state, losses, records, run, write_lines

import meshloop

pytestmark = pytest.mark.gpu

HELD_OUT = "eval_test_validation"
ON_THE_CPU = 1.376  # Quickstart's held-out loss, in bfloat16.


def train(job, *flags, model="lm.Quickstart", status=0, **knobs):
    settings = [f"--fdl.{name}={value}" for name, value in knobs.items()]
    return run(f"--model={model}", f"--job_log_dir={job}", *flags, *settings, status=status)


@pytest.mark.parametrize(
    "knobs",
    [{}, {"mesh": None}, {"matmul_precision": "int8"}, {"matmul_precision": "fp8"}],
    ids=str,
)
def test_quickstart_learns_as_on_the_cpu(knobs):
    assert "No fused kernel" not in train("job", "--eval_on_test", **knobs)
    assert losses("job", HELD_OUT)[-1] == pytest.approx(ON_THE_CPU, rel=0.02)


def test_float32_gives_the_cpus_curve(monkeypatch):
    train("gpu", model="Tiny")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    train("cpu", model="Tiny")
    np.testing.assert_allclose(losses("gpu"), losses("cpu"), rtol=1e-5)


@pytest.mark.parametrize("model", ["lm.Quickstart", "lm.TinyMoE"])
def test_a_resumed_run_ends_bit_for_bit_as_an_unbroken_one(model):
    knobs = {"model": model, "seq_len": 512, "schedule": "constant", "num_layers": 1}
    train("whole", **knobs, num_train_steps=20)
    for steps in (10, 20):
        train("resumed", **knobs, num_train_steps=steps)
    assert_same_state(arrays("whole", 20), arrays("resumed", 20))


@pytest.mark.parametrize(
    ("model", "knobs", "engine"),
    [
        ("lm.Quickstart", {}, {}),
        ("lm.Quickstart", {"sliding_window": 24, "num_kv_heads": 2}, {"speculative_tokens": 3}),
        ("lm.Quickstart", {}, {"weight_dtype": "int8", "kv_cache_dtype": "int8"}),
        ("lm.TinyMoE", {}, {}),
    ],
    ids=str,
)
def test_the_engine_gives_the_log_probabilities_of_the_cpu_in_float32(
    model, knobs, engine, monkeypatch
):
    train("job", model=model, num_train_steps=60, num_layers=2, **knobs)
    assert jax.default_backend() == "gpu"
    prompts = ["A", "The function returns " * 3, "When an exception is raised, "]
    predictor = meshloop.Predictor(model, "job", **engine)
    found = list(predictor.generate(prompts, max_new_tokens=40, logprobs=True, top_p=0.9))

    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    rows = [list(prompt.encode()) + x["tokens"] for prompt, x in zip(prompts, found, strict=True)]
    path = write_lines("rows.jsonl", [{"prompt": row} for row in rows])
    scoring = {"decode_files": path, "prompt_logprobs": True, "max_new_tokens": 0}
    train("job", "--mode=decode_once", model=model, dtype="float32", **scoring)
    for ours, exact in zip(found, records("job", "decoder", 60), strict=True):
        gaps = np.subtract(ours["logprobs"], exact["prompt_logprobs"][-len(ours["logprobs"]) :])
        assert np.abs(gaps).mean() < 0.02


def test_a_run_that_exhausts_memory_names_the_knobs_that_help():
    sizes = {"seq_len": 8192, "batch_size": 4096, "model_dim": 512, "num_layers": 2}
    output = train("job", model="lm.Synthetic", microbatches=1, status=1, **sizes)
    assert "ran out of memory" in output and "Traceback" not in output
