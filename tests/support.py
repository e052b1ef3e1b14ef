"""Small experiments and helpers that several test files use. Also loadable with --module."""

import dataclasses
import json
import os
import pathlib
import socket
import subprocess
import sys
import time

import fiddle as fdl
import flax.linen as nn
import jax
import numpy as np
import optax
from meshloop.configs import lm
from meshloop.trainer.checkpoints.reader import Checkpoint
from meshloop.trainer.data.text.dataset import TextDataset
from meshloop.trainer.layers.rope import Rope
from meshloop.trainer.models.config import Architecture, DecoderConfig
from meshloop.trainer.models.decoder import Decoder

import meshloop

ROOT = pathlib.Path(__file__).parent.parent


@meshloop.register
class Tiny(lm.Quickstart):
    seq_len = 32
    num_layers = 1
    num_heads = 4
    num_kv_heads = 2
    model_dim = 16
    mlp_dim = 32
    zero_init_outputs = False
    dtype = "float32"
    optimizer = "adamw"
    schedule = "cosine"
    warmup_steps = 1
    batch_size = 4
    num_train_steps = 6
    save_interval_steps = 2
    summary_interval_steps = 1
    max_new_tokens = 4
    prompts = ["The ", "A"]


@meshloop.register
class Unlucky(Tiny):
    """In the last process, the twentieth batch raises or never comes."""

    hangs: bool = False
    num_train_steps = 30

    def datasets(self):
        train, *others = super().datasets()
        fdl.update_callable(train, UnluckyText)
        train.hangs = self.hangs
        return [train, *others]


@meshloop.register
class Slow(Tiny):
    """Each step leaves a file when it starts on the device, and then takes three seconds."""

    num_train_steps = 30

    def gradient_transformation(self, schedule):
        def pause(count):
            pathlib.Path(f"started_{count + 1}").touch()
            time.sleep(3)
            return np.float32(-0.01)

        rate = jax.ShapeDtypeStruct((), np.float32)
        return optax.scale_by_schedule(lambda count: jax.pure_callback(pause, rate, count))


@dataclasses.dataclass(kw_only=True)
class UnluckyText(TextDataset):
    hangs: bool

    def batches(self, start, rows):
        for number, batch in enumerate(super().batches(start, rows)):
            if number == 20 and jax.process_index() == jax.process_count() - 1:
                time.sleep(600 * self.hangs)
                raise ZeroDivisionError("a bug in the data")
            yield batch


def start(*arguments, devices=1, under=(), **options):
    command = [
        *under,
        sys.executable,
        ROOT / "main.py",
        f"--module={__file__}",
        *map(str, arguments),
    ]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=environment, **pipes | options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def start_two(*arguments, **options):
    place = f"--server_addr=127.0.0.1:{free_port()}", "--num_hosts=2"
    return [start(*arguments, *place, f"--host_idx={index}", **options) for index in range(2)]


def finish(process, status=0, timeout=600):
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def run(*arguments, status=0, **options):
    return finish(start(*arguments, **options), status)


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def read_lines(path):
    return [json.loads(line) for line in pathlib.Path(path).read_bytes().splitlines()]


def write_lines(path, rows):
    pathlib.Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def metrics(job, name="train"):
    return read_lines(pathlib.Path(job, "summaries", name, "metrics.jsonl"))


def losses(job, name="train"):
    return [row["loss"] for row in metrics(job, name)]


def records(job, kind, step):
    paths = sorted(pathlib.Path(job).glob(f"{kind}_out/*/{kind}_out_{step}_shard_*.jsonl"))
    return [row for path in paths for row in read_lines(path)]


def steps(job, folder=""):
    paths = pathlib.Path(job, "checkpoints", folder).glob("checkpoint_" + "[0-9]" * 8)
    return sorted(int(path.name[-8:]) for path in paths)


def checkpoint_path(job, step):
    return pathlib.Path(job, "checkpoints", f"checkpoint_{step:08d}").resolve()


def arrays(job, step):
    checkpoint = Checkpoint(checkpoint_path(job, step))
    device = jax.sharding.make_single_device_sharding(jax.devices()[0])
    key = jax.random.key(0).dtype
    wanted = {
        name: jax.ShapeDtypeStruct(shape, key if dtype == str(key) else dtype, sharding=device)
        for name, (shape, dtype) in checkpoint.manifest.arrays.items()
    }
    found = checkpoint.restore(wanted).items()
    return jax.device_get({n: jax.random.key_data(x) if x.dtype == key else x for n, x in found})


def assert_same_state(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)


def random_decoder(kind="llama", config=None, **changes):
    """Weights large enough that every part of the model bears on the likeliest token."""
    sizes = {"vocab_size": 264, "context": 160, "num_layers": 2, "num_heads": 4, "model_dim": 32}
    blocks = {"biases": ("qkv", "out", "mlp", "norm")}
    if kind == "llama":
        blocks = {"rope": Rope(), "norm": "rms", "gated_mlp": True, "activation": "silu"}
        blocks |= {"num_kv_heads": 2, "qk_norm": True, "tie_embeddings": False}
    shape = Architecture(**sizes | blocks | changes)
    model = Decoder(DecoderConfig(architecture=shape, init_std=0.3, **config or {}))
    init = jax.jit(lambda: nn.unbox(model.init(jax.random.key(0), np.zeros((1, 2), int))))
    return model, init()["params"]


def logits_of(model, params, tokens, *layout):
    return model.apply({"params": params}, method=lambda m: m.logits(m(tokens, *layout)))
