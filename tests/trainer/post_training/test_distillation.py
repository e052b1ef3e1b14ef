import json

import numpy as np
import pytest
import safetensors.numpy
from hub_support import edit_json, write_model
from meshloop.configs import hf
from post_training_support import PLAIN, pair_rows
from support import arrays, metrics, write_lines

import meshloop


@pytest.fixture
def knobs():
    rows = [{"prompt": x["prompt"], "completion": x["chosen"]} for x in pair_rows(12)]
    student = {"pretrained": str(write_model(vocab_size=264)), "seq_len": 64}
    return PLAIN | student | {"train_files": write_lines("rows.jsonl", rows), "batch_size": 4}


def test_a_heads_padding_has_no_effect_and_the_teacher_is_not_saved(knobs):
    """The teacher is the student, with more rows of padding and other values in them."""
    folder = write_model("teacher", vocab_size=264)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        tensors[name] = np.concatenate([tensors[name][:260], np.ones((12, 32), np.float32)])
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", vocab_size=272)
    knobs |= {"teacher": str(folder), "num_train_steps": 1, "mesh": None}
    meshloop.train_and_evaluate(hf.Distill(**knobs), job_log_dir="job")
    [row] = metrics("job")
    assert abs(row["loss"]) < 1e-6 and row["grad_norm"] < 1e-5 and row["text_loss"] > 5
    assert not any("teacher" in name for name in arrays("job", 1))

    write_model("teacher", vocab_size=264, std=0.1)
    with pytest.raises(meshloop.UserError, match=r"weights of teacher.* have changed"):
        meshloop.train_and_evaluate(hf.Distill(**knobs | {"num_train_steps": 2}), job_log_dir="job")


def test_a_teacher_with_two_ids_swapped_is_refused(knobs):
    path = write_model("teacher", vocab_size=264) / "tokenizer.json"
    core = json.loads(path.read_text())
    ids = core["model"]["vocab"]
    first, second = list(ids)[70:72]
    ids[first], ids[second] = ids[second], ids[first]
    path.write_text(json.dumps(core))
    with pytest.raises(meshloop.UserError, match="another vocabulary than the student: token"):
        meshloop.train_and_evaluate(hf.Distill(**knobs, teacher="teacher"), job_log_dir="job")
    with pytest.raises(meshloop.UserError, match="Name the teacher"):
        meshloop.train_and_evaluate(hf.Distill(**knobs), job_log_dir="job")
