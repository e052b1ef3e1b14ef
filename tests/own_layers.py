"""Layers, decoders and mistakes of an author's own. Also loadable with --module."""

import fiddle as fdl
import flax.linen as nn
import jax
import jax.numpy as jnp
from support import Tiny

import meshloop
from meshloop import layers


class Gated(layers.Mlp):
    @nn.compact
    def __call__(self, x):
        self.sow("row_metrics", "input_size", jnp.abs(x).mean((1, 2)))
        gate = layers.Linear(x.shape[-1], name="side")(x) + nn.Dense(x.shape[-1])(x)
        return super().__call__(x) * nn.sigmoid(gate)


class Sloped(layers.Attention):
    def position_bias(self, distance):
        slopes = self.param("slopes", nn.initializers.uniform(0.5), (self.num_heads,))
        return -slopes[:, None] * distance


class Latent(nn.Module):
    """From scratch, with one shared head whose values are narrower than its keys."""

    @nn.compact
    def __call__(self, x, context):
        def heads(name, count, size):
            return layers.Linear(count * size, name=name)(x).reshape(*x.shape[:2], count, size)

        y = layers.attend(self, heads("q", 2, 8), heads("k", 1, 8), heads("v", 1, 4), context)
        return layers.Linear(x.shape[-1], name="o")(y.reshape(*x.shape[:2], -1))


@meshloop.register
class Mixed(Tiny):
    """Two kinds of block, in turn."""

    num_layers = 4
    init_std = 0.3

    def block(self, index):
        block = super().block(index)
        if index % 2:
            block.attention = fdl.Config(Latent)
        else:
            fdl.update_callable(block.attention, Sloped)
            fdl.update_callable(block.mlp, Gated)
            block.attention.window = 5
        return block


class OwnLogits(meshloop.Decoder):
    def logits(self, hidden):
        return 2 * super().logits(hidden)


class OwnCall(meshloop.Decoder):
    def __call__(self, *inputs):
        return 2 * super().__call__(*inputs)


class Shouts(meshloop.Decoder):
    def process_decode_out(self, record):
        return record | {"text": f"{record['prompt']}!"}


class TrainsOtherwise(meshloop.Decoder):
    def compute_predictions(self, batch):
        found = super().compute_predictions(batch)
        return found | {"hidden": 2 * found["hidden"]}


class WithHead(meshloop.Decoder):
    @nn.compact
    def logits(self, hidden):
        return super().logits(hidden + nn.Dense(hidden.shape[-1], name="head")(hidden))


def with_decoder(kind, base=Tiny):
    class Changed(base):
        def task(self):
            task = super().task()
            fdl.update_callable(task.model, kind)
            return task

    return Changed


class Narrow(layers.Mlp):
    def __call__(self, x):
        return super().__call__(x)[..., :1]


class Shifted(layers.Mlp):
    def __call__(self, x):
        return super().__call__(x + jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1])


class Uncached(layers.Attention):
    def __call__(self, x, context):
        return jax.lax.cumsum(x, axis=1)
