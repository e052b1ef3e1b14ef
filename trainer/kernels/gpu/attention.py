"""cuDNN's fused attention."""

import jax

_LONGEST_ROW_WITH_DENSE_MASK = 4096


def fits(query: jax.Array, value: jax.Array, is_packed: bool, dtype: str) -> bool:
    _, length, _, head_dim = query.shape
    has_shape = head_dim % 8 == 0 and value.shape[-1] == head_dim <= 128 and length % 64 == 0
    # cuDNN takes segments as a mask of length x length.
    has_room = not is_packed or length <= _LONGEST_ROW_WITH_DENSE_MASK
    return dtype == "bfloat16" and has_shape and has_room


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array | None,
    window: int | None,
    causal: bool,
    scale: float,
    dtype: str,
    implementation: str = "cudnn",
) -> jax.Array:
    return jax.nn.dot_product_attention(
        *(x.astype(dtype) for x in (query, key, value)),
        mask=None if segments is None else segments[:, None, :, None] == segments[:, None, None, :],
        scale=scale,
        is_causal=causal,
        local_window_size=(window - 1, 0) if window else None,
        implementation=implementation,  # type: ignore[call-overload]
    )
