"""Kernels that take each row by itself: norms, rotations, activations, the loss."""

import math
from typing import Any

import numpy as np

from ..calls import Activation, CrossEntropy, Norm, Rotation
from .language import float_at, int32_at, invoke, reader, routine, set_float
from .vectors import LANES, between, exp, largest, load, maximum, store, total, vector

_read_norm, _read_activation, _read_loss = map(reader, (Norm, Activation, CrossEntropy))
_read_rotation = reader(Rotation)
_float: Any = np.float32


@routine
def norm(call: int, task: int, scratch: int) -> None:
    p = _read_norm(call)
    width, share = p.width, _float(1 / p.width)
    d_scale = p.d_weights + 8 * task * width
    if p.d_out:
        invoke("memset", (d_scale, 0, 8 * width))
    for row in range(task * p.block, min((task + 1) * p.block, p.rows)):
        x, out, d_out = p.x + 4 * row * width, p.out + 4 * row * width, p.d_out + 4 * row * width
        sums = squares = vector(0.0)
        for n in range(0, width if p.centered else 0, LANES):
            sums += load(x + 4 * n, width - n)
        mean = total(sums) * share
        for n in range(0, width, LANES):
            y = between(0, width - n, load(x + 4 * n, width - n) - mean, 0.0)
            squares += y * y
        factor = _float(1 / math.sqrt(total(squares) * share + p.epsilon))
        plain = weighted = vector(0.0)
        for n in range(0, width, LANES):
            at, count = 4 * n, width - n
            y, scale = (load(x + at, count) - mean) * factor, load(p.scale + at, count)
            if p.d_out:
                outer, d_bias = load(d_out + at, count), d_scale + 4 * width
                plain, weighted = plain + outer * scale, weighted + outer * scale * y
                store(d_scale + at, load(d_scale + at, count) + outer * y, count)
                store(d_bias + at, load(d_bias + at, count) + outer, count)
            else:
                store(
                    out + at, y * scale + load(p.bias + at, count) if p.bias else y * scale, count
                )
        shift, slope = total(plain) * share * _float(p.centered), total(weighted) * share
        for n in range(0, width if p.d_out else 0, LANES):
            at, count = 4 * n, width - n
            y = (load(x + at, count) - mean) * factor
            outer = load(d_out + at, count) * load(p.scale + at, count)
            store(out + at, (outer - shift - y * slope) * factor, count)


@routine
def rotation(call: int, task: int, scratch: int) -> None:
    p = _read_rotation(call)
    half = p.half
    for token in range(task * p.block, min((task + 1) * p.block, p.tokens)):
        angles = 4 * half * (token % p.period)
        for n in range(0, half, LANES):
            count = half - n
            cos = load(p.cos + angles + 4 * n, count)
            sin = load(p.sin + angles + 4 * n, count) * p.direction
            for head in range(token * p.heads, (token + 1) * p.heads):
                at = 8 * half * head + 4 * n
                first, second = load(p.x + at, count), load(p.x + at + 4 * half, count)
                store(p.out + at, first * cos - second * sin, count)
                store(p.out + at + 4 * half, second * cos + first * sin, count)


@routine
def activation(call: int, task: int, scratch: int) -> None:
    p = _read_activation(call)
    for n in range(task * p.block, min((task + 1) * p.block, p.size), LANES):
        at, count = 4 * n, min(p.size - n, LANES)
        x = load(p.x + at, count)
        factor = load(p.factor + at, count) if p.factor else vector(1.0)
        gate = 1.0 / (1.0 + exp(0.0 - maximum(-88.0, x * (x * p.cubic * x + p.linear))))
        if p.d_out:
            outer, slope = load(p.d_out + at, count) * gate, x * p.cubic * x * 3.0 + p.linear
            store(p.out + at, outer * factor * (1.0 + x * (1.0 - gate) * slope), count)
            if p.factor:
                store(p.d_factor + at, outer * x, count)
        else:
            store(p.out + at, x * gate * factor, count)


@routine
def cross_entropy(call: int, task: int, scratch: int) -> None:
    p = _read_loss(call)
    width = p.width
    for row in range(task * p.block, min((task + 1) * p.block, p.rows)):
        logits, token = p.logits + 4 * row * width, int32_at(p.targets + 4 * row)
        is_known = 0 <= token < width
        chosen = float_at(logits + 4 * token) if is_known else _float(math.nan)
        top, sums = vector(-math.inf), vector(0.0)
        for n in range(0, width, LANES):
            top = maximum(between(0, width - n, load(logits + 4 * n, width - n), top), top)
        best = largest(top)
        for n in range(0, width, LANES):
            powers = between(0, width - n, exp(load(logits + 4 * n, width - n) - best), 0.0)
            sums += powers
            if p.weights:
                store(logits + 4 * n, powers, width - n)
        set_float(p.losses + 4 * row, math.log(total(sums)) + (best - chosen))
        set_float(p.correct + 4 * row, _float(chosen == best))
        if p.weights:
            weight = float_at(p.weights + 4 * row)
            factor = weight / total(sums)
            for n in range(0, width, LANES):
                store(logits + 4 * n, load(logits + 4 * n, width - n) * factor, width - n)
            if is_known:
                set_float(logits + 4 * token, float_at(logits + 4 * token) - weight)
