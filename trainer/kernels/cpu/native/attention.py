"""Attention, a block of queries by a block of keys at a time, so its memory does not grow."""

import math
from typing import Any

import numpy as np

from ..calls import MAX_HEAD_DIM, MAX_QUERIES, SCRATCH_BYTES, Attention, AttentionGradient
from .language import float_at, helper, int32_at, invoke, prefetch, reader, routine, set_float
from .packing import Operand
from .products import SCRATCH_USED, multiply
from .vectors import (
    LANES,
    between,
    copy,
    exp,
    largest,
    load,
    load_any,
    load_bfloat16,
    maximum,
    store,
    total,
    vector,
    where_below,
    where_bits,
)

_KEYS = 256
_SCORE_ROW = 4 * _KEYS + 64
_SCORES = SCRATCH_USED
_D_SCORES = _SCORES + MAX_QUERIES * _SCORE_ROW
_QUERIES = _D_SCORES + MAX_QUERIES * _SCORE_ROW
_MIXED = _QUERIES + MAX_QUERIES * 4 * MAX_HEAD_DIM
_STATISTICS = _MIXED + MAX_QUERIES * 4 * MAX_HEAD_DIM
_GATHERED = _STATISTICS + MAX_QUERIES * 8
assert _GATHERED + _KEYS * 4 * MAX_HEAD_DIM <= SCRATCH_BYTES
_LOWEST = -1e30

_read_attention, _read_gradient = reader(Attention), reader(AttentionGradient)
_float: Any = np.float32


@helper
def _floats(address: int, stride: int, depth_first: int) -> Operand:
    return Operand(address, stride, 4, depth_first, 0)


@helper
def _segments(ids: int, first: int, last: int) -> tuple[int, int]:
    """The lowest and the highest id at these positions."""
    low = high = int32_at(ids + 4 * first)
    for position in range(first, last + 1):
        own = int32_at(ids + 4 * position)
        low, high = min(low, own), max(high, own)
    return low, high


@routine
def first_key(call: int, row: int, first: int, last: int) -> int:
    """Before which the queries at these positions see none, in whole vectors."""
    p = _read_attention(call)
    key, ids = max(0, first - p.window + 1), p.segment_ids + 4 * row * p.length
    if p.segment_ids:
        low, high = _segments(ids, first, last)
        while not low <= int32_at(ids + 4 * key) <= high:
            key += 1
    return key - key % LANES


@routine
def end_of_keys(call: int, row: int, first: int, last: int, end: int) -> int:
    """From which on the queries at these positions see none, in a sequence of length `end`."""
    p = _read_attention(call)
    if p.causal:
        return min(end, last + 1)
    if p.segment_ids:
        ids = p.segment_ids + 4 * row * p.length
        low, high = _segments(ids, first, last)
        while not low <= int32_at(ids + 4 * end - 4) <= high:
            end -= 1
    return end


@helper
def _bias_offset(p: Any, head: int, position: int, key: int) -> int:
    return 4 * (head * (2 * p.reach + 1) + p.reach + key - position)


@helper
def _tanh(x: Any) -> Any:
    """A ratio of polynomials near zero, where the exponential's form would cancel."""
    square = x * x
    near = x * (945.0 + square * (105.0 + square)) / (945.0 + square * (420.0 + square * 15.0))
    far = 2.0 / (1.0 + exp(0.0 - maximum(x * 2.0, vector(-80.0)))) - 1.0
    return where_below(square, 0.25, near, far)


@helper
def _scaled(p: Any, scores: Any) -> Any:
    if p.softcap:
        return _tanh(scores * (p.scale / p.softcap)) * p.softcap
    return scores * p.scale


@helper
def _visible(p: Any, row: int, position: int, key: int, count: int, scores: Any) -> Any:
    """The scores of a query with the next `count` keys. Hidden ones become -inf."""
    stop = min(position + 1 - key, count) if p.causal else count
    scores = between(position - p.window + 1 - key, stop, scores, -math.inf)
    if p.segment_ids:
        ids = p.segment_ids + 4 * row * p.length
        own = int32_at(ids + 4 * position)
        scores = where_bits(load(ids + 4 * key, count), own, scores, -math.inf)
    return scores


@routine
def gather(call: int, side: int, row: int, head: int, first: int, count: int, target: int) -> None:
    """Copies tokens of the keys, or on `side` 1 of the values, out of their pages as floats."""
    p = _read_attention(call)
    pool = p.values if side else p.keys
    size, item, done = pool.size, pool.item_size, 0
    pages, channels = p.table + 4 * row * p.table_width, pool.channel_scales + 4 * head * size
    while done < count:
        index, offset = divmod(first + done, p.page_size)
        page = min(max(int32_at(pages + 4 * index), 0), p.num_pages - 1)
        skip = (int32_at(pages + 4 * min(index + 1, p.table_width - 1)) - page) * pool.page_stride
        number = (head * p.num_pages + page) * p.page_size + offset
        for token in range(number, number + min(p.page_size - offset, count - done)):
            source, factor = pool.data + token * size * item, _float(1)
            if pool.token_scales:
                factor = total(load_bfloat16(pool.token_scales + 2 * token, 1))
            own = target + 4 * done * size
            done += 1
            if item == 4 and size % LANES == 0:
                for n in range(0, 4 * size, 4 * LANES):
                    prefetch(source + n + 4 * skip)
                    store(own + n, load(source + n, LANES), LANES)
                continue
            for n in range(0, size, LANES):
                prefetch(source + item * (n + skip))
                x = load_any(source + item * n, item, size - n) * factor
                x = x * load(channels + 4 * n, size - n) if pool.channel_scales else x
                store(own + 4 * n, x, size - n)


@helper
def _in_place(pool: Any, row: int, head: int, key: int) -> tuple[int, int]:
    start = row * pool.page_stride + head * pool.head_stride + key * pool.token_stride
    return pool.data + 4 * start, 4 * pool.token_stride


@routine
def attention(call: int, task: int, scratch: int) -> None:
    """A task is some tokens of one row, with all the heads that share a key-value head."""
    p = _read_attention(call)
    group, size, width = p.group, p.keys.size, p.values.size
    blocks, kv_heads = (p.length + p.block - 1) // p.block, p.heads // p.group
    row, head = divmod(task // blocks, kv_heads)
    token = (blocks - 1 - task % blocks) * p.block  # The longest come first.
    tokens, start, end = min(p.block, p.length - token), 0, p.length
    if p.table:
        start = max(int32_at(p.starts + 4 * row), 0)
        end = min(int32_at(p.ends + 4 * row), p.table_width * p.page_size)
    position = start + token
    queries = group * max(min(tokens, end - position), 0)
    end = end_of_keys(call, row, position, position + tokens - 1, end)
    first = (row * p.length + token) * p.heads + head * group
    scores, mixed, statistics = scratch + _SCORES, scratch + _MIXED, scratch + _STATISTICS

    for n in range(queries):
        source = p.query + 4 * size * (first + n // group * p.heads + n % group)
        copy(scratch + _QUERIES + 4 * size * n, source, size, 1.0)
        set_float(statistics + 8 * n, _LOWEST)
        set_float(statistics + 8 * n + 4, 0.0)
    key = begin = first_key(call, row, position, position + tokens - 1) if queries else end
    while key < end:
        count = min(_KEYS - key % _KEYS, end - key)
        keys, values = _in_place(p.keys, row, head, key), _in_place(p.values, row, head, key)
        if p.table:
            keys, values = (scratch + _GATHERED, 4 * size), (scratch + _GATHERED, 4 * width)
            gather(call, 0, row, head, key, count, keys[0])
        left, right = _floats(scratch + _QUERIES, 4 * size, 0), _floats(keys[0], keys[1], 0)
        multiply(p.tile, left, right, scores, _SCORE_ROW, queries, count, size, 0, scratch)
        for n in range(queries):
            own, before = scores + n * _SCORE_ROW, float_at(statistics + 8 * n)
            top, sums, place = vector(before), vector(0.0), position + n // group
            bias = p.bias + _bias_offset(p, head * group + n % group, place, key)
            for m in range(0, count, LANES):
                x = _scaled(p, load(own + 4 * m, LANES))
                if p.bias:
                    x += load(bias + 4 * m, count - m)
                x = _visible(p, row, place, key + m, count - m, x)
                store(own + 4 * m, x, LANES)
                top = maximum(x, top)
            best = largest(top)
            for m in range(0, count, LANES):
                x = exp(load(own + 4 * m, LANES) - best)
                store(own + 4 * m, x, LANES)
                sums += x
            denominator = total(sums)
            if key > begin:
                fade = largest(exp(before - best))
                denominator += fade * float_at(statistics + 8 * n + 4)
                copy(mixed + 4 * width * n, mixed + 4 * width * n, width, fade)
            set_float(statistics + 8 * n, best)
            set_float(statistics + 8 * n + 4, denominator)
        if p.table:
            gather(call, 1, row, head, key, count, values[0])
        left, right = _floats(scores, _SCORE_ROW, 0), _floats(values[0], values[1], 1)
        multiply(p.tile, left, right, mixed, 4 * width, queries, width, count, key > begin, scratch)
        key += count

    for n in range(tokens * group):
        out = p.out + 4 * width * (first + n // group * p.heads + n % group)
        if n >= queries:
            invoke("memset", (out, 0, 4 * width))
            continue
        denominator = float_at(statistics + 8 * n + 4)
        copy(out, mixed + 4 * width * n, width, 1 / denominator)
        if p.log_totals:
            place = (row * p.heads + head * group + n % group) * p.length + token + n // group
            set_float(
                p.log_totals + 4 * place, float_at(statistics + 8 * n) + math.log(denominator)
            )


@routine
def attention_gradient(call: int, task: int, scratch: int) -> None:
    """A task is one query head of one row."""
    g = _read_gradient(call)
    p, tile = g.forward, g.forward.tile
    row, head = divmod(task, p.heads)
    size, width, first = p.keys.size, p.values.size, row * p.length * p.heads + head
    narrow, wide = 4 * p.heads * size, 4 * p.heads * width
    scores, d_scores, statistics = scratch + _SCORES, scratch + _D_SCORES, scratch + _STATISTICS
    d_keys, d_values = g.d_keys + 4 * size * first, g.d_values + 4 * width * first
    for token in range(p.length):
        invoke("memset", (d_keys + token * narrow, 0, 4 * size))
        invoke("memset", (d_values + token * wide, 0, 4 * width))
    d_bias = g.d_bias + 4 * row * p.heads * (2 * p.reach + 1)
    if p.bias:
        invoke("memset", (d_bias + _bias_offset(p, head, p.reach, 0), 0, 8 * p.reach + 4))
    for token in range(0, p.length, p.block):
        queries, place = min(p.block, p.length - token), first + token * p.heads
        query, d_query = p.query + 4 * size * place, g.d_query + 4 * size * place
        out, d_out = p.out + 4 * width * place, g.d_out + 4 * width * place
        for n in range(queries):
            sums = vector(0.0)
            for m in range(0, width, LANES):
                at = n * wide + 4 * m
                sums += load(out + at, width - m) * load(d_out + at, width - m)
            set_float(statistics + 4 * n, total(sums))
        key = begin = first_key(call, row, token, token + queries - 1)
        end = end_of_keys(call, row, token, token + queries - 1, p.length)
        while key < end:
            count = min(_KEYS, end - key)
            keys, key_stride = _in_place(p.keys, row, head // p.group, key)
            values, value_stride = _in_place(p.values, row, head // p.group, key)
            left, right = _floats(query, narrow, 0), _floats(keys, key_stride, 0)
            multiply(tile, left, right, scores, _SCORE_ROW, queries, count, size, 0, scratch)
            left, right = _floats(d_out, wide, 0), _floats(values, value_stride, 0)
            multiply(tile, left, right, d_scores, _SCORE_ROW, queries, count, width, 0, scratch)
            for n in range(queries):
                log_total = float_at(p.log_totals + 4 * (task * p.length + token + n))
                mean = float_at(statistics + 4 * n)
                for m in range(0, count, LANES):
                    at = n * _SCORE_ROW + 4 * m
                    x = score = _scaled(p, load(scores + at, LANES))
                    offset = _bias_offset(p, head, token + n, key + m)
                    if p.bias:
                        x += load(p.bias + offset, count - m)
                    x = exp(_visible(p, row, token + n, key + m, count - m, x) - log_total)
                    store(scores + at, x, LANES)
                    x *= load(d_scores + at, LANES) - mean
                    if p.bias:
                        store(d_bias + offset, load(d_bias + offset, count - m) + x, count - m)
                    if p.softcap:
                        x *= 1.0 - score * score / (p.softcap * p.softcap)
                    store(d_scores + at, x * p.scale, LANES)
            left, right = _floats(scores, _SCORE_ROW, 1), _floats(d_out, wide, 1)
            multiply(
                tile, left, right, d_values + key * wide, wide, count, width, queries, 1, scratch
            )
            left, right = _floats(d_scores, _SCORE_ROW, 1), _floats(query, narrow, 1)
            multiply(
                tile, left, right, d_keys + key * narrow, narrow, count, size, queries, 1, scratch
            )
            left, right = _floats(d_scores, _SCORE_ROW, 0), _floats(keys, key_stride, 1)
            multiply(tile, left, right, d_query, narrow, queries, size, count, key > begin, scratch)
            key += count
