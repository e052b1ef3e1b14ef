"""Rows and tiny experiments for the tests of post-training. Also loadable with --module."""

import random

import numpy as np
from meshloop.configs import hf
from support import arrays, write_lines

import meshloop

PLAIN = {"dtype": "float32", "warmup_steps": 0, "schedule": "constant", "trackers": []}
PLAIN |= {"summary_interval_steps": 1, "mesh": {"data": -1}}
ONE_SGD_STEP = PLAIN | {"optimizer": "sgd", "beta1": 0, "clip_norm": None, "num_train_steps": 1}
ONE_SGD_STEP |= {"learning_rate": 1.0}


def words(chance, least, most):
    return "".join(chance.choices("abcdef ", k=chance.randint(least, most))).strip() or "a"


def pair_rows(count, seed=0, chat=False):
    chance = random.Random(seed)
    rows = [
        {"prompt": words(chance, 3, 30) + ":", "chosen": words(chance, 1, 20) + "+"}
        | {"rejected": words(chance, 1, 20) + "-"}
        for _ in range(count)
    ]
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    as_chat = [{k: [{"role": roles[k], "content": x}] for k, x in row.items()} for row in rows]
    return as_chat if chat else rows


def write_prompts(count=8, name="prompts.jsonl"):
    rows = pair_rows(count, seed=len(name))
    return write_lines(name, [{"id": f"p{n}", "prompt": x["prompt"]} for n, x in enumerate(rows)])


def weights_of(job, step):
    found = arrays(job, step).items()
    return {n.removeprefix("params."): x for n, x in found if n.startswith("params.")}


def assert_close_weights(ours, theirs, tolerance=1e-5):
    assert ours.keys() == theirs.keys()
    for name, array in ours.items():
        np.testing.assert_allclose(array, theirs[name], rtol=0, atol=tolerance, err_msg=name)


@meshloop.register
class Lower(hf.GRPO):
    """Rewards the share of lower-case letters."""

    batch_size = 2
    group_size = 4
    max_new_tokens = 6
    dtype = "float32"

    def reward(self, row, text):
        return sum(map(str.islower, text)) / 6 + sum(map(ord, text)) % 7 / 100
