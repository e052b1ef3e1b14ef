"""What each kernel is given. JAX's side fills in arrays and numbers; the kernel reads addresses.

A kernel's work is cut into tasks, each of which writes its own part of the results. No sum is
split between tasks, so the results do not depend on the number of threads.
"""

from typing import Any, NamedTuple

Buffer = Any
"""An array, the shape of a result, or None. In the kernel it is an address, or zero."""

SCRATCH_BYTES = 4 * 2**20
"""For each thread."""
MAX_BLOCK_ROWS = 320
MAX_HEAD_DIM = 576
MAX_QUERIES = 96
"""In one task of attention, counting each head of a group."""


class Layout(NamedTuple):
    """How a matrix lies in its buffer."""

    stride: int
    """Elements from one stored row to the next."""
    item_size: int
    """4 is float32, 2 is bfloat16 and 1 is int8."""
    depth_first: int
    """Whether a stored row belongs to one place along the summed axis."""
    group_stride: int
    block_stride: int = 0
    """Only a packed matrix has one. Its `stride` is the depth of a block."""
    start: int = 0


class Product(NamedTuple):
    """Groups of products, [rows, depth] x [depth, columns]."""

    tile: Any
    left: Buffer
    right: Buffer
    out: Buffer
    left_layout: Layout
    right_layout: Layout
    rows: int
    columns: int
    depth: int
    groups: int
    bounds: Buffer = None
    """int32 [groups + 1]: where each group's rows, or else its part of the depth, begin."""
    splits_depth: int = 0
    accumulates: int = 0
    column_scales: Buffer = None
    first_scale: int = 0
    block_rows: int = 0
    block_columns: int = 0
    used_rows: Buffer = None
    """int32 [1]: the result is zero from this row on."""


class Pool(NamedTuple):
    """Keys or values, and the elements between neighbours along each of their axes."""

    data: Buffer
    token_scales: Buffer
    channel_scales: Buffer
    item_size: int
    size: int
    head_stride: int
    page_stride: int
    token_stride: int


class Attention(NamedTuple):
    """Queries, [rows, length, heads, size], over pages. Without a table, a row is one page."""

    tile: Any
    query: Buffer
    keys: Pool
    values: Pool
    out: Buffer
    length: int
    heads: int
    group: int
    block: int
    """Tokens in a task."""
    causal: int
    window: int
    scale: float
    softcap: float
    """Zero is none."""
    bias: Buffer = None
    """[heads, 2 * reach + 1]: for a key that lies from `reach` before a query to as far after."""
    reach: int = 0
    segment_ids: Buffer = None
    log_totals: Buffer = None
    """[rows, heads, length]: the log of each softmax's denominator."""
    starts: Buffer = None
    ends: Buffer = None
    table: Buffer = None
    table_width: int = 0
    page_size: int = 0
    num_pages: int = 0


class AttentionGradient(NamedTuple):
    """The gradients of keys and values have a part for each query head."""

    forward: Attention
    d_out: Buffer
    d_query: Buffer
    d_keys: Buffer
    d_values: Buffer
    d_bias: Buffer
    """A part for each row."""


class Norm(NamedTuple):
    """With `d_out`, `out` is the gradient of `x`."""

    x: Buffer
    scale: Buffer
    bias: Buffer
    out: Buffer
    rows: int
    width: int
    block: int
    centered: int
    epsilon: float
    d_out: Buffer = None
    d_weights: Buffer = None
    """[tasks, 2, width]: each task's share of the gradients of the scale and the bias."""


class Activation(NamedTuple):
    """x * sigmoid(linear * x + cubic * x**3), times `factor` if there is one. With `d_out`, `out`
    is the gradient of `x`."""

    x: Buffer
    factor: Buffer
    out: Buffer
    size: int
    block: int
    linear: float
    cubic: float
    d_out: Buffer = None
    d_factor: Buffer = None


class Rotation(NamedTuple):
    """Turns each head's two halves by the angles of its token. The tables repeat after `period`."""

    x: Buffer
    cos: Buffer
    sin: Buffer
    out: Buffer
    tokens: int
    period: int
    heads: int
    half: int
    block: int
    direction: float


class CrossEntropy(NamedTuple):
    """With `weights`, the logits are replaced by their gradient."""

    logits: Buffer
    targets: Buffer
    weights: Buffer
    losses: Buffer
    correct: Buffer
    rows: int
    width: int
    block: int


class Zeros(NamedTuple):
    """Memory to clear."""

    out: Buffer
    size: int
