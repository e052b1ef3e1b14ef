"""Runs a sequence of blocks: one by one, as a scan, or as a pipeline."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from ..core import axes, trees
from ..core.errors import UserError
from ..core.protocols import Tree
from ..kernels import tuning
from ..kernels.masks import FUSED
from ..kernels.page_store import Store
from ..kernels.paged_attention import Placement
from .block import checked
from .cache import CACHE
from .context import Context, Options
from .linear import MATRICES, PRODUCT
from .pipeline import pipelined

ROW_METRICS = "row_metrics"
"""The collection in which a layer may sow a value for each row. The model reports its mean."""
_policies = jax.checkpoint_policies
_REMAT_POLICIES = {
    "dots": _policies.save_only_these_names(PRODUCT, FUSED),
    "full": _policies.nothing_saveable,
}
Sums = dict[str, jax.Array]


class Description(NamedTuple):
    """What a block declares about itself."""

    cache: Tree
    """An abstract `Store` of one token for each array that it caches in decoding."""
    matrices: frozenset[str]
    row_metrics: frozenset[str]


@functools.partial(jax.jit, static_argnums=0)
def apply_block(
    block: nn.Module, params: Tree, x: jax.Array, context: Context, cache: Tree = None
) -> tuple[jax.Array, Tree, Sums]:
    """Returns the new `x`, the extended cache and the block's row metrics. As a compiled function
    of its weights, it is traced once for all equal blocks."""

    def run(params: Tree, x: jax.Array, context: Context) -> tuple[jax.Array, Tree, Sums]:
        variables = {"params": params, CACHE: cache or {}}
        y, state = block.apply(variables, x, context, method=_call, mutable=[CACHE, ROW_METRICS])
        return y.astype(x.dtype), state[CACHE], _row_metrics(state)

    policy = _REMAT_POLICIES.get(context.options.remat)
    return (jax.checkpoint(run, policy=policy) if policy else run)(params, x, context)


def init_blocks(
    blocks: Sequence[nn.Module], key: jax.Array, width: int, options: Options
) -> list[Tree]:
    """Equal blocks are drawn together, which compiles in a fraction of the time."""
    keys, params = jax.random.split(key, len(blocks)), dict[int, Tree]()
    for block in dict.fromkeys(blocks):
        indices = [index for index, other in enumerate(blocks) if other == block]
        init = functools.partial(_init, block, width, options, None)
        own = keys if len(indices) == len(blocks) else keys[jnp.array(indices)]
        stacked = jax.vmap(init)(own)
        if others := set(stacked) - {"params", ROW_METRICS}:
            raise UserError(
                f"A layer of block {indices[0]} has variables in {sorted(others)}. Layers of a "
                "block may have parameters, a cache and row metrics, but no other state."
            )
        for place, index in enumerate(indices):
            params[index] = jax.tree.map(itemgetter(place), stacked.get("params", {}))
    return [params[index] for index in range(len(blocks))]


@functools.lru_cache(maxsize=256)
def describe(block: nn.Module, width: int, decoding: bool) -> Description:
    one = jnp.ones(1, jnp.int32)
    placement = Placement(one, one, one[:, None, None], page_size=1) if decoding else None
    init = functools.partial(_init, block, width, Options(describing=True), placement)
    variables = jax.eval_shape(lambda: init(jax.random.key(0)))
    sown = traverse_util.flatten_dict(variables.get(ROW_METRICS, {}))
    matrices = frozenset(trees.flatten(variables.get(MATRICES, {})))
    return Description(variables.get(CACHE, {}), matrices, frozenset(path[-1] for path in sown))


def map_stores(change: Callable[..., Any], cache: Tree, *others: Tree) -> Tree:
    return jax.tree.map(change, cache, *others, is_leaf=lambda node: isinstance(node, Store))


def stores_of(cache: Tree) -> list[Store]:
    return jax.tree.leaves(cache, is_leaf=lambda node: isinstance(node, Store))


def with_stores(cache: Tree, stores: Iterable[Store]) -> Tree:
    """The inverse of `stores_of`."""
    given = iter(stores)
    return map_stores(lambda _: next(given), cache)


def run_blocks(
    blocks: Sequence[nn.Module],
    params: Sequence[Tree],
    x: jax.Array,
    context: Context,
    scans: bool,
    pipeline_microbatches: int | None = None,
    after_block: Callable[[int, jax.Array], Any] = lambda index, x: None,
) -> tuple[jax.Array, Sums]:
    """Returns `x` and the mean over layers of each row metric. With a `stage` axis in the mesh it
    is a pipeline. `after_block` sees the output of each block that runs alone."""
    stages, width = axes.open_axes().get("stage", 1), x.shape[-1]

    def count_metrics() -> collections.Counter[str]:
        names = (describe(block, width, False).row_metrics for block in blocks)
        return collections.Counter(itertools.chain.from_iterable(names))

    # A loop's carry needs all its entries from the start.
    names = count_metrics() if scans or stages > 1 else ()
    flow, layers = (x, {name: jnp.zeros(len(x)) for name in names}), list(enumerate(params))
    stacked = functools.partial(_stacked, width, tuning.transfer_dtype(context.options.dtype))
    if stages > 1:
        pattern = pipeline_pattern(blocks, stages)
        run = functools.partial(_scan, pattern)
        flow = pipelined(run, stacked(pattern, layers), flow, context, pipeline_microbatches)
    else:
        for start, period, count in _repeats(blocks, scans):
            pattern, own = blocks[start : start + period], layers[start : start + period * count]
            if count > 1:
                flow = _scan(pattern, stacked(pattern, own), flow, context)
            else:
                flow = _run(pattern, own, flow, context)
                after_block(start, flow[0])
    x, sums = flow
    counts = count_metrics() if sums else {}
    return x, {name: total / counts[name] for name, total in sums.items()}


def pipeline_pattern(blocks: Sequence[nn.Module], stages: int) -> Sequence[nn.Module]:
    """The shortest run of blocks that every stage repeats."""
    axes.require_divides("stage", stages, len(blocks), "layers")
    each = len(blocks) // stages
    for period in (n for n in range(1, each + 1) if each % n == 0):
        if blocks[period:] == blocks[:-period]:
            return blocks[:period]
    raise UserError(
        f"The mesh's stage axis ({stages}) needs each stage to have the same {each} kinds of "
        "block in the same order, and this model's differ."
    )


def _repeats(blocks: Sequence[nn.Module], scans: bool) -> Iterator[tuple[int, int, int]]:
    """Cuts the blocks into runs, each a start, a pattern's length and how often it repeats."""
    kinds, start = list(map(blocks.index, blocks)) if scans else [], 0
    while start < len(blocks):
        best = 1, 1
        for period in range(1, (len(kinds) - start) // 2 + 1):
            pairs = zip(kinds[start:], kinds[start + period :], strict=False)
            count = 1 + len(list(itertools.takewhile(lambda p: p[0] == p[1], pairs))) // period
            if count > 1 and period * count > best[0] * best[1]:
                best = period, count
        yield start, *best
        start += best[0] * best[1]


def _stacked(
    width: int, dtype: str, pattern: Sequence[nn.Module], layers: list[tuple[int, Tree]]
) -> list[Tree]:
    """Stacking here, not in the stored weights, gives every way of running the same checkpoint.
    It costs no pass of its own, since it is also where the matrices are narrowed to `dtype`."""

    def narrow(block: nn.Module, params: Tree) -> Tree:
        names = () if dtype == "float32" else describe(block, width, False).matrices
        named = trees.flatten(params)
        return trees.fill(params, {n: x.astype(dtype) for n, x in named.items() if n in names})

    places = (
        [(index, narrow(block, params)) for index, params in layers[place :: len(pattern)]]
        for place, block in enumerate(pattern)
    )
    return [jax.tree.map(lambda *arrays: jnp.stack(arrays), *own) for own in places]


def _scan(pattern: Sequence[nn.Module], stacked: Tree, flow: Tree, context: Context) -> Tree:
    return jax.lax.scan(lambda f, own: (_run(pattern, own, f, context), None), flow, stacked)[0]


def _run(pattern: Sequence[nn.Module], layers: Tree, flow: Tree, context: Context) -> Tree:
    x, sums = flow
    for block, (index, params) in zip(pattern, layers, strict=True):
        params, x = tuning.no_sooner(params, x)
        x, _, metrics = apply_block(block, params, x, context.for_layer(index))
        sums = sums | {name: sums.get(name, 0) + value for name, value in metrics.items()}
    return x, sums


def _call(block: nn.Module, x: jax.Array, context: Context) -> jax.Array:
    with context.active():
        return checked(block, x, context)


def _init(
    block: nn.Module, width: int, options: Options, placement: Placement | None, key: jax.Array
) -> Tree:
    context = Context(jnp.zeros((1, 2), jnp.int32), placement=placement, options=options)
    with tuning.portable_kernels():
        return block.init(key, jnp.zeros((1, 2, width)), context, method=_call)


def _row_metrics(state: Tree) -> Sums:
    sums: dict[str, Any] = {}
    for path, values in traverse_util.flatten_dict(state.get(ROW_METRICS, {})).items():
        sums[path[-1]] = sum(values, sums.get(path[-1], 0))
    return sums
