import pathlib

import numpy as np
import pytest
from hub_support import write_model
from meshloop.configs import hf
from post_training_support import PLAIN, Lower, pair_rows, write_prompts
from support import metrics, read_lines, records, write_lines

import meshloop

PMAP = PLAIN | {"mesh": None}


def test_a_head_tuned_with_lora_survives_checkpoint_export_and_adapter():
    rows = [
        {"text": x[side], "label": side} for x in pair_rows(16) for side in ("rejected", "chosen")
    ]
    path = write_lines("texts.jsonl", rows)
    knobs = PMAP | {"pretrained": str(write_model()), "lora_rank": 2, "learning_rate": 0.03}
    experiment = hf.Classifier(**knobs, train_files=path, eval_files=path)
    result = meshloop.train_and_evaluate(experiment, job_log_dir="job", eval_on_test=True)
    assert result["step"] == 6 and result["eval_validation"]["accuracy"] == 1
    expected = records("job", "eval", 6)
    assert [x["prediction"] for x in expected] == [x["label"] for x in rows]

    unlabelled = write_lines("new.jsonl", [{"text": x["text"], "note": "kept"} for x in rows])
    for form in ("whole", "adapter"):
        meshloop.export(
            hf.Classifier(), job_log_dir="job", output_dir=form, export_adapter=form == "adapter"
        )
        meshloop.infer(
            hf.Classifier(**PMAP, pretrained=form, eval_files=unlabelled), job_log_dir=f"{form}_job"
        )
        found = read_lines(f"{form}_job/output/validation/predict_0.jsonl")
        assert [(x["prediction"], x["note"]) for x in found] == [(x["label"], "kept") for x in rows]
        probabilities = [x["probability"] for x in expected]
        assert [x["probability"] for x in found] == pytest.approx(probabilities, abs=1e-5)
    with pytest.raises(meshloop.UserError, match=r"sequence classifier\. Use hf\.Classifier"):
        meshloop.evaluate(
            hf.Pretrained(pretrained="whole", eval_files=unlabelled), job_log_dir="lm"
        )
    assert "text-classification" in pathlib.Path("whole/README.md").read_text()


def test_a_pairs_margin_is_taken_off_its_lead():
    margins = [0.5, None, -2, "3", ""]
    rows = [x | {"margin": margin} for x, margin in zip(pair_rows(5), margins, strict=True)]
    knobs = PMAP | {"pretrained": str(write_model())}
    meshloop.evaluate(hf.RewardModel(**knobs, eval_files=write_lines("a.jsonl", rows)), "job")
    found = records("job", "eval", 0)
    leads = np.array([x["chosen_reward"] - x["rejected_reward"] for x in found])
    expected = np.logaddexp(0, [0.5, 0, -2, 3, 0] - leads)
    assert [x["loss"] for x in found] == pytest.approx(expected, abs=1e-5)

    wrong = write_lines("b.jsonl", [rows[0] | {"margin": "wide"}])
    with pytest.raises(meshloop.UserError, match="line 1: margin must be a finite number"):
        meshloop.evaluate(hf.RewardModel(**knobs, eval_files=wrong), "other")


def test_a_reward_model_learns_and_rewards_rollouts():
    path, base = write_lines("pairs.jsonl", pair_rows(24)), str(write_model())
    experiment = hf.RewardModel(**PMAP, pretrained=base, train_files=path, learning_rate=0.02)
    meshloop.train_and_evaluate(experiment, job_log_dir="job")
    assert metrics("job")[-1]["preference_accuracy"] > 0.8
    meshloop.export(hf.RewardModel(), job_log_dir="job", output_dir="judge")

    knobs = PMAP | {"pretrained": base, "eval_files": write_prompts(5), "num_samples": 2}
    policy = Lower(**knobs, reward_model="judge", reward_weights={"main": 0, "model": 3})
    meshloop.evaluate(policy, job_log_dir="policy")
    answers = records("policy", "eval", 0)
    texts = write_lines(
        "texts.jsonl", [{"prompt": x["prompt"], "completion": x["text"]} for x in answers]
    )
    meshloop.infer(
        hf.RewardModel(**PMAP, pretrained="judge", eval_files=texts), job_log_dir="alone"
    )
    alone = [3 * x["reward"] for x in read_lines("alone/output/validation/predict_0.jsonl")]
    assert [x["reward"] for x in answers] == pytest.approx(alone, abs=1e-4) and len(set(alone)) > 5
