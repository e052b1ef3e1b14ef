"""Infer, verify and images, through the command line."""

import gzip
import pathlib
import shutil
import socket

import numpy as np
import pytest
from meshloop.configs import vision
from support import ROOT, finish, free_port, metrics, read_lines, run, start, start_two, wait_for
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import meshloop

pytestmark = pytest.mark.extended

OWN = f"--module={ROOT / 'tests/own_models.py'}", "--model=Own", "--job_log_dir=job"


def test_infer_is_the_same_on_eight_devices_and_two_processes_and_after_a_kill():
    def take():
        rows = read_lines("job/output/test/predict_6.jsonl")
        shutil.rmtree("job/output")
        return rows

    infer, port = (*OWN, "--mode=infer", "--fdl.pause=0.2"), free_port()
    run(*OWN)
    run(*infer)
    expected = [row | {"first": pytest.approx(row["first"], abs=1e-6)} for row in take()]
    assert len(expected) == 41
    for process in start_two(*infer, "--fdl.mesh=None"):
        finish(process)
    assert take() == expected

    victim = start(*infer, f"--jax_profiler_port={port}")
    wait_for(
        lambda: any(p.stat().st_size for p in pathlib.Path("job").glob("output/*/.*.draft")), victim
    )
    socket.create_connection(("127.0.0.1", port)).close()
    victim.kill()
    finish(victim, -9)
    assert "examples were done before" in run(*infer, devices=8)
    assert take() == expected


def test_verify_passes_the_decoder_with_experts_and_exits_with_1_on_a_bug():
    assert run("--mode=verify", "--model=Tiny", "--fdl.num_experts=4").count("ok   ") == 8
    assert "FAILED   no token sees" in run("--mode=verify", *OWN[:2], "--fdl.bug=future", status=1)


@pytest.fixture
def bars():
    """In MNIST's format: the digit is the height of a bar."""
    labels = np.arange(200, dtype=np.uint8) % 10
    images = np.zeros((200, 28, 28), np.uint8)
    for image, label in zip(images, labels, strict=True):
        image[2 * label : 2 * label + 2] = 255
    for name, header, content in (("images-idx3", 16, images), ("labels-idx1", 8, labels)):
        pathlib.Path(f"t10k-{name}-ubyte.gz").write_bytes(
            gzip.compress(bytes(header) + content.tobytes())
        )
    knobs = {"tfds_data_dir": "tfds", "tfds_download": ".", "max_shift": 0}
    return images, knobs | {"num_train_steps": 150, "batch_size": 16, "model_dim": 32}


def test_the_classifier_learns_and_shows_images(bars):
    meshloop.train_and_evaluate(vision.MnistViT(num_layers=1, **bars[1]), "job", eval_on_test=True)
    [row] = metrics("job", "eval_test_test")
    assert (row["accuracy"], row["weight"]) == (1, 40)
    assert (
        EventAccumulator("job/summaries/eval_test_test").Reload().Images("samples")[0].height == 28
    )


def test_the_captioner_names_images_and_prefix_reuse_tells_them_apart(bars):
    images, knobs = bars
    meshloop.train_and_evaluate(vision.DigitCaptioner(encoder_layers=1, **knobs), "job")
    assert meshloop.decode("DigitCaptioner", "job", once=True)["test"][0]["exact_match"] >= 0.9
    predictor = meshloop.Predictor("DigitCaptioner", "job", page_size=1, decode_slots=1)
    rows = [{"prompt": "A ", "image": images[digit]} for digit in (0, 9, 0)]
    assert predictor.predict(rows) == ["zero", "nine", "zero"]
    assert predictor.predict(rows[1:2]) == ["nine"]
    assert predictor.predict(rows[:1]) == ["zero"]
    assert predictor.generator.schedulers[0].statistics.reused > 0
