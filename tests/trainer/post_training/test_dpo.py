import math
import shutil

import numpy as np
import pytest
from hub_support import write_model
from meshloop.configs import hf
from meshloop.trainer.job import reference
from post_training_support import (
    ONE_SGD_STEP,
    PLAIN,
    assert_close_weights,
    pair_rows,
    weights_of,
)
from support import arrays, assert_same_state, losses, metrics, records, write_lines

import meshloop


@pytest.fixture
def knobs():
    files = write_lines("pairs.jsonl", pair_rows(14))
    return PLAIN | {"pretrained": str(write_model()), "train_files": files, "batch_size": 6}


def train(job, knobs, kind=hf.DPO, **flags):
    return meshloop.train_and_evaluate(kind(**knobs), job_log_dir=job, **flags)


@pytest.mark.parametrize(
    "setups",
    [
        [{"mesh": None, "packing": False, "microbatches": 2}],
        pytest.param(
            [
                {"mesh": {"fsdp": 2, "tensor": 2}, "microbatches": 3},
                {"mesh": {"data": 2, "sequence": 2}},
                {"mesh": {"data": 2, "stage": 2}, "microbatches": 1},
                {"mesh": None, "scan_layers": True, "remat": "full"},
            ],
            marks=pytest.mark.extended,
        ),
    ],
)
def test_steps_do_not_depend_on_how_they_are_split(knobs, setups):
    knobs |= ONE_SGD_STEP | {"num_train_steps": 2, "learning_rate": 0.05}
    knobs["pretrained"] = str(write_model("deeper", num_hidden_layers=2))
    train("plain", knobs)
    assert losses("plain")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert [row["weight"] for row in metrics("plain")] == [6, 6]
    for number, setup in enumerate(setups):
        train(f"job{number}", knobs | setup)
        assert losses(f"job{number}") == pytest.approx(losses("plain"), abs=1e-5)
        assert_close_weights(weights_of(f"job{number}", 2), weights_of("plain", 2))


def test_a_full_job_scores_its_reference_once_and_keeps_no_copy(knobs, monkeypatch):
    knobs |= {"num_train_steps": 6, "save_interval_steps": 1, "learning_rate": 0.01}
    knobs |= {"dtype": "bfloat16", "save_max_to_keep": None}
    train("whole", knobs)
    assert losses("whole")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert not any(name.startswith("reference") for name in arrays("whole", 6))

    # A longer run scores the further pairs with the first weights, and not with the trained ones.
    train("longer", knobs | {"num_train_steps": 1})
    train("longer", knobs)
    assert_same_state(arrays("longer", 6), arrays("whole", 6))

    write_model(std=0.1)
    new = {"eval_files": write_lines("new.jsonl", pair_rows(3, seed=1))}
    with pytest.raises(meshloop.UserError, match="model that this job began from have changed"):
        meshloop.evaluate(hf.DPO(**new), job_log_dir="whole")
    monkeypatch.delattr(reference, "_starting_weights")
    train("resumed", knobs, restore_checkpoint_dir="whole", restore_checkpoint_step=4)
    assert_same_state(arrays("resumed", 6), arrays("whole", 6))


@pytest.mark.extended
def test_the_reference_of_an_adapter_is_that_adapter_as_the_job_began(knobs):
    rows = [{"prompt": x["prompt"], "completion": x["chosen"]} for x in pair_rows(14)]
    knobs |= {"lora_rank": 2, "learning_rate": 0.03, "num_train_steps": 2, "seq_len": 64}
    train("sft", knobs | {"train_files": write_lines("sft.jsonl", rows)}, hf.Finetune)
    with pytest.raises(
        meshloop.UserError, match=r"would lose or rescale them\. Give it lora_rank=2"
    ):
        train("bare", knobs | {"warm_start_dir": "sft", "lora_rank": 0})

    knobs |= {"warm_start_dir": "sft", "dtype": "bfloat16", "eval_files": "pairs.jsonl"}
    train("dpo", knobs, eval_on_test=True)
    assert losses("dpo")[0] == pytest.approx(math.log(2), abs=1e-6)
    tuned = weights_of("sft", 2)
    shutil.rmtree("sft")
    train("dpo", knobs | {"num_train_steps": 3})
    kept = {n[10:]: x for n, x in arrays("dpo", 3).items() if n.startswith("reference.")}
    assert_same_state(kept, {name: x for name, x in tuned.items() if "lora" in name})

    meshloop.export(hf.DPO(), "dpo", output_dir="adapter", export_adapter=True)
    write_model(std=0.1)  # The job's other weights are now no longer those that are published.
    with pytest.raises(meshloop.UserError, match="only LoRA weights were trained"):
        meshloop.export(hf.DPO(), "dpo", output_dir="misfit", export_adapter=True)

    def reference_scores(step):
        rows = records("dpo", "eval", step)
        return [row["chosen_logprob"] - row["chosen_reward"] / 0.1 for row in rows]

    meshloop.evaluate(hf.DPO(), job_log_dir="dpo", restore_checkpoint_step=3)
    np.testing.assert_allclose(reference_scores(3), reference_scores(2), atol=1e-4)
    assert metrics("dpo", "eval_test_validation")[-1]["preference_accuracy"] > 0.7


def test_knobs_without_effect_are_refused(knobs):
    with pytest.raises(meshloop.UserError, match=r"z_loss has no effect in hf\.DPO"):
        train("job", knobs | {"z_loss": 0.1})


def test_preview_shows_both_sides(knobs):
    found = meshloop.preview(hf.DPO(**knobs), job_log_dir="job")["datasets"]["train"]
    first = pair_rows(1)[0]
    assert (found["rows"], found["num_train_steps"]) == (14, 3)
    for example, side in zip(found["examples"], ("chosen", "rejected"), strict=False):
        assert example["text"].startswith(first["prompt"] + first[side])
        assert example["scored"][0].startswith(first[side])
