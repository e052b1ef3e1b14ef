"""Soft caps, sinks, latent attention and LongRoPE in the objectives, against Transformers."""

import pytest
from family_support import CONFIGS, save_with_transformers
from hub_support import edit_json, write_tokenizer
from meshloop.configs import hf
from peer_support import reference, their_logits, their_loss_sum
from post_training_support import PLAIN, Lower, pair_rows, write_prompts
from support import metrics, records, write_lines
from text_support import byte_tokenizer

import meshloop

pytestmark = pytest.mark.extended
ONE_STEP = PLAIN | {"num_train_steps": 1, "batch_size": 4}
NAMES = ["gemma2", *(pytest.param(n, marks=pytest.mark.long) for n in ("gpt_oss", "deepseek_v3"))]
TOKENIZER = byte_tokenizer(None, special=())


def saved(name, folder="original"):
    config = CONFIGS[name] | {"vocab_size": 257}
    return str(write_tokenizer(save_with_transformers(config, folder), TOKENIZER))


@pytest.mark.parametrize("name", [*NAMES, pytest.param("phi3", marks=pytest.mark.long)])
def test_dpo_scores_answers_as_transformers_does(name):
    rows, folder = pair_rows(6), saved(name)
    files = dict.fromkeys(("train_files", "eval_files"), write_lines("pairs.jsonl", rows))
    experiment = hf.DPO(pretrained=folder, learning_rate=0, **ONE_STEP, **files)
    meshloop.train_and_evaluate(experiment, job_log_dir="job", eval_on_test=True)
    theirs = reference(folder)
    for row, found in zip(rows, records("job", "eval", 1), strict=True):
        prompt = TOKENIZER.encode(row["prompt"])
        for side in ("chosen", "rejected"):
            ids = [*prompt, *TOKENIZER.encode(row[side]), 256]
            expected = -their_loss_sum(theirs, ids, len(prompt))
            assert found[f"{side}_logprob"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_grpo_updates_with_the_distribution_that_it_sampled(name):
    knobs = {"pretrained": saved(name), "train_files": write_prompts(), "temperature": 0.6}
    meshloop.train_and_evaluate(Lower(**knobs, **ONE_STEP), job_log_dir="job")
    assert metrics("job")[0]["logprob_gap"] < 1e-5


def test_a_teacher_and_its_student_each_apply_their_own_cap():
    student, teacher = saved("gemma2"), saved("gemma2", "teacher")
    edit_json(f"{teacher}/config.json", final_logit_softcapping=0.7)
    files = write_lines("rows.jsonl", [{"prompt": "o", "completion": "ne text"}] * 8)
    knobs = {"pretrained": student, "teacher": teacher, "train_files": files, "seq_len": 16}
    meshloop.train_and_evaluate(hf.Distill(**knobs, **ONE_STEP), job_log_dir="job")
    own, wanted = (
        their_logits(reference(x), [TOKENIZER.encode("one text")]).log_softmax(-1)
        for x in (student, teacher)
    )
    divergence = (wanted.exp() * (wanted - own)).sum(-1).mean().item()
    assert metrics("job")[0]["loss"] == pytest.approx(divergence, rel=1e-4)
