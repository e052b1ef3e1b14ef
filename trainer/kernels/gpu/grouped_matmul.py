"""A product for each expert, in one Pallas kernel for Hopper GPUs.

JAX's own multiplies every tile of the buffer, used or not, and with an `expert` axis most are not.
Here each expert's rows start on a tile, so a tile has one expert and needs no mask.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from .. import target

_STEP, _STAGES = 64, 3  # Summed elements in a step of the pipeline, and steps in flight.


def obstacle(sizes: list[int], dtype: str) -> str | None:
    if int(target.current().generation) != 9 or dtype != "bfloat16":
        return "the GPU's needs dtype=bfloat16, on Hopper"
    if any(size % _STEP for size in sizes):
        return f"the GPU's needs each device's share of a width to be a multiple of {_STEP}"
    return None


def tile_size(mean_load: float) -> int:
    return 128 if mean_load > 64 else 64


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def grouped_matmul(
    x: jax.Array, stack: jax.Array, tiles: jax.Array, tile: int, dtype: str
) -> jax.Array:
    """Rows [n, in] through `stack`, [experts, out, in]. The experts take so many `tiles` of rows
    each, in order. Rows after the last of these are left unwritten."""
    return _by_tile(x, stack, tiles, tile, is_backward=False)


def _backward(tile: int, dtype: str, saved: Any, gradient: jax.Array) -> tuple[Any, ...]:
    x, stack, tiles = saved
    d_x = _by_tile(gradient, stack, tiles, tile, is_backward=True)
    return d_x, _by_expert(gradient, x, tiles * (tile // _STEP)), None


grouped_matmul.defvjp(lambda *inputs: (grouped_matmul(*inputs), inputs[:3]), _backward)


def _by_tile(
    x: jax.Array, stack: jax.Array, tiles: jax.Array, tile: int, is_backward: bool
) -> jax.Array:
    from jax import pallas as pl

    width = stack.shape[2 if is_backward else 1]
    block = _block(width)
    owners = (jnp.arange(len(x) // tile)[:, None] >= jnp.cumsum(tiles)).sum(1, dtype=jnp.int32)

    def body(owners: Any, x: Any, stack: Any, out: Any) -> None:
        row, column = jax.lax.axis_index("row"), jax.lax.axis_index("column")
        expert = owners[row]

        @pl.when(expert < len(tiles))
        def _() -> None:
            left = (tile, _STEP), lambda k: (row, k)
            right: Any = (block, _STEP), lambda k: (column, k)
            if is_backward:
                right = (_STEP, block), lambda k: (k, column)
            part = out.at[pl.ds(row * tile, tile), pl.ds(column * block, block)]
            steps = x.shape[1] // _STEP
            _sum_into(part, steps, (x, stack.at[expert]), (left, right), (False, not is_backward))

    grid = {"row": len(owners), "column": width // block}
    return _launch(body, (len(x), width), x.dtype, grid)(owners, x, stack)


def _by_expert(gradient: jax.Array, x: jax.Array, steps: jax.Array) -> jax.Array:
    """For each expert, its `steps` blocks of rows of `gradient`, transposed, times those of `x`."""
    from jax import pallas as pl

    height, width = _block(gradient.shape[1]), _block(x.shape[1])

    def body(starts: Any, steps: Any, gradient: Any, x: Any, out: Any) -> None:
        expert, row, column = map(jax.lax.axis_index, ("expert", "row", "column"))
        start = starts[expert]
        left = (_STEP, height), lambda k: (start + k, row)
        right = (_STEP, width), lambda k: (start + k, column)
        part = out.at[expert, pl.ds(row * height, height), pl.ds(column * width, width)]
        _sum_into(part, steps[expert], (gradient, x), (left, right), (True, False))

    shape = len(steps), gradient.shape[1], x.shape[1]
    grid = {"expert": len(steps), "row": shape[1] // height, "column": shape[2] // width}
    return _launch(body, shape, x.dtype, grid)(jnp.cumsum(steps) - steps, steps, gradient, x)


def _sum_into(out: Any, steps: Any, operands: Any, blocks: Any, transposed: Any) -> None:
    """Writes the sum of the products of `steps` pairs of blocks. `blocks` has each operand's
    block shape, and its place in a step."""
    from jax import pallas as pl
    from jax.pallas import mosaic_gpu as plgpu

    def accumulate(total: Any) -> jax.Array:
        def add(_: Any, *pair: Any) -> None:
            turned = zip(pair, transposed, strict=True)
            plgpu.wgmma(total, *(x.transpose((1, 0)) if turn else x for x, turn in turned))

        # A product is still running when its step ends, so its blocks are released a step later.
        specs = [plgpu.BlockSpec(shape, place, delay_release=1) for shape, place in blocks]
        run = plgpu.emit_pipeline(add, grid=(steps,), in_specs=specs, max_concurrent_steps=_STAGES)
        pl.when(steps > 0)(lambda: run(*operands))
        return total[...]

    sums = pl.run_scoped(accumulate, plgpu.ACC(out.shape))

    def store(shared: Any) -> None:
        shared[...] = sums.astype(out.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(shared, out)
        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(store, plgpu.SMEM(out.shape, out.dtype))


def _launch(body: Any, shape: tuple[int, ...], dtype: Any, grid: dict[str, int]) -> Any:
    from jax.pallas import mosaic_gpu as plgpu

    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(shape, dtype),
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
    )


def _block(size: int) -> int:
    return 128 if size % 128 == 0 else 64
