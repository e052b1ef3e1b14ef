"""A small model of an author's own, and ways of getting one wrong. Also loadable with --module."""

import dataclasses
import time

import fiddle as fdl
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import meshloop


class Bigram(nn.Module):
    bug: str

    def setup(self):
        self.table, self.head = nn.Embed(7, 8), nn.Dense(7)
        if self.bug == "unused":
            self.spare = self.param("spare", nn.initializers.ones, 3)

    def compute_predictions(self, batch):
        x = self.table(batch["inputs"])
        if self.bug == "future":
            x += jnp.roll(x, -1, axis=1)
        if self.bug == "batch mean":
            x -= x.mean(0)
        if self.bug == "branch" and x.sum() > 0:
            x = -x
        self.sow("summaries", "size", jnp.abs(x).max())
        return self.head(x)

    def compute_loss(self, logits, batch):
        weights = batch["weights"]
        losses = -(nn.log_softmax(logits) * nn.one_hot(batch["targets"], 7)).sum(-1) * weights
        if self.bug == "bare loss":
            return losses.sum()
        pairs = {"mean": (losses.sum() / weights.sum(), 1), "rows": (losses.sum(), len(weights))}
        return {"loss": pairs.get(self.bug, (losses.sum(), weights.sum()))}, {}

    def predict(self, batch, scale=1.0):
        logits = self.compute_predictions(batch)
        return {"first": logits[:, 0, 0] * scale, "likeliest": logits.argmax(-1)}

    def summarize(self, batch):
        return {
            "total": batch["x"].sum(),
            "x": batch["x"],
            "noise": jax.random.normal(self.make_rng("sample")),
        }

    def decode(self, batch):
        return {"next": self.compute_predictions(batch)[:, -1].argmax(-1)}

    def process_decode_out(self, record):
        return record | {"letter": "abcdefg"[record["next"]]}


@dataclasses.dataclass(kw_only=True)
class Digits(meshloop.Dataset):
    bug: str
    size: int
    pause: float = 0.0

    def batches(self, start, rows):
        end = 2**62 if self.is_training else self.size
        for first in range(0 if self.bug == "restart" else start, end, self.batch_size):
            numbers = np.arange(first + rows.start, min(first + rows.stop, end))[:, None]
            length = 6 + (self.bug == "ragged" and first > 0)
            tokens = (numbers * numbers + np.arange(length) * numbers // 3) % 7
            weights = np.float32(np.arange(length - 1) <= numbers % 5)
            names = np.array([f"row {number}" for number in numbers[:, 0]], str)
            time.sleep(self.pause)
            yield {
                "inputs": tokens[:, :-1],
                "targets": tokens[:, 1:],
                "weights": weights,
                "name": names,
            }


@meshloop.register
class Own(meshloop.Experiment):
    bug: str = ""
    learning_rate: float = 0.1
    test_rows: int = 41
    pause: float = 0.0
    batch_size = 3
    num_train_steps = 6

    def task(self):
        learner = fdl.Config(meshloop.Learner, learning_rate=self.learning_rate, num_steps=6)
        return fdl.Config(meshloop.Task, model=fdl.Config(Bigram, self.bug), learner=learner)

    def datasets(self):
        common = {"batch_size": self.batch_size, "bug": self.bug, "size": self.test_rows}
        return [
            fdl.Config(Digits, name="train", is_training=True, **common),
            fdl.Config(Digits, name="test", pause=self.pause, **common),
        ]

    def decoder_datasets(self):
        return self.datasets()[1:]
