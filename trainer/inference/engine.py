"""The device side of decoding: fixed-shape, donated state, and no notion of text or requests."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from ..backends import processes
from ..core import hardware
from ..core.contracts import Tree
from ..core.errors import UserError
from ..layers.paged_cache import Placement
from ..layers.quantized import scale_for
from ..models.costs import cache_bytes_per_token
from ..models.decoder import Decoder, Soft
from .programs import Pool, outer_params, programs_for
from .sampling import Sampled, Slot, make_slot
from .settings import EngineSettings, Sampling

_FIRST_CPU_POOL_BYTES = 2**29
_FIXED_CPU_POOL_BYTES = 2**31
_CALIBRATION_HEADROOM = 1.25
_CALIBRATION_WINDOW = 512


class DecodeState(NamedTuple):
    pools: list[Pool]
    slots: Slot


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]
    """The whole sequence's pages, up to the last of these tokens."""
    slot: int = 0
    targets: Sequence[int] | None = None
    """In a prefill, the tokens that follow each of `tokens`, to get their log-probabilities."""
    image: np.ndarray | None = None
    """In a prefill, the pixels that the sequence's first `image_tokens` positions stand for."""
    top_count: int = 0
    """How many of the likeliest tokens in the place of each target are wanted too."""
    allowed: np.ndarray | None = None
    """In `generate`, a bit for each token that may be sampled, the lowest first."""


class Engine:
    """Runs one copy of the weights, on the devices of `mesh`.

    A sequence is `prefill`ed up to its last token and `insert`ed in a slot. Each `generate` then
    takes its last token and samples the next, until the slot is `release`d. The caller owns the
    pages. Each call consumes the state that it is given, and returns before the devices finish.
    """

    def __init__(
        self,
        model: Decoder,
        params: Tree,
        mesh: Mesh,
        settings: EngineSettings | None = None,
        real_vocab_size: int | None = None,
        calibration_tokens: Sequence[int] = (),
        fixed_pool: bool = False,
    ) -> None:
        """Ids from `real_vocab_size` on are padding, and are never sampled. A pool that grows
        needs new programs each time, so a server asks for a `fixed_pool`."""
        self.settings = settings = settings or EngineSettings()
        config, self._shape = model.config, model.config.architecture
        self.num_slots, self.page_size = settings.decode_slots, settings.page_size
        self.context = settings.decode_context or self._shape.context
        if self.context > self._shape.context and not self._shape.rope:
            raise UserError(
                f"decode_context ({self.context}) exceeds "
                f"the model's {self._shape.context} positions."
            )
        self.vocab_size = real_vocab_size or self._shape.vocab_size
        self.image_tokens = getattr(model, "image_tokens", 0)
        self.image_shape = model.encoder.image_shape if self.image_tokens else None
        self._mesh = mesh
        architecture = dataclasses.replace(
            self._shape, context=max(self.context, self._shape.context)
        )
        plain = dataclasses.replace(config, architecture=architecture, lora_rank=0, remat="none")
        self._programs = programs_for(model.clone(config=plain), mesh)
        self.params = self._convert(model, params)

        # Rows come in a few sizes, which bounds the number of compiled programs.
        on_cpu = hardware.on_cpu()
        self._chunk = 16 if on_cpu else 128
        self._prefill_sizes = (1, 2, 4, 8, 16, 32) if on_cpu else (1, 4, 16)
        self._pages_in_block = max(1, min(64 if on_cpu else 512, self.context) // self.page_size)
        self._blocks = -(-self.context // (self._pages_in_block * self.page_size))
        most = self.num_slots * (1 + settings.speculative_tokens)
        sizes = [1, 4, 8, 16, 24, 32, 48, 64, 96] if on_cpu else [8, 32]
        self._generate_sizes = [n for n in sizes + [2**k for k in range(7, 17)] if n < most] + [
            most
        ]

        self._kv_dtype = (
            config.dtype if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype
        )
        self._scales: list[Any] = [(None, None)] * self._shape.num_layers
        if self._kv_dtype == "int8_static":
            self._scales = self._calibrate(calibration_tokens)
        self.num_pages = self._pool_limit()
        if fixed_pool and on_cpu and not settings.num_pages:
            modest = max(
                _FIXED_CPU_POOL_BYTES // self.page_bytes, -(-self.context // self.page_size)
            )
            self.num_pages = min(self.num_pages, modest)
        self.first_pages = self.num_pages
        if (
            on_cpu and not fixed_pool
        ):  # Clearing gigabytes takes seconds, so it grows as it is used.
            self.first_pages = min(self.num_pages, -(-_FIRST_CPU_POOL_BYTES // self.page_bytes))

    @property
    def page_bytes(self) -> int:
        return self.page_size * cache_bytes_per_token(self._shape, self._kv_dtype)

    def init_decode_state(self) -> DecodeState:
        slots = self._programs.new_slots(self._slot(Sampling(), (0, 0), (), 0), self.num_slots)
        return DecodeState(self._new_pools(self.first_pages, self._kv_dtype), slots)

    def prefill(
        self, state: DecodeState, spans: Sequence[Span]
    ) -> tuple[DecodeState, list[list[Sampled]]]:
        """Fills the spans' pages, in order, so a span may read pages that an earlier one fills.
        Returns each of a span's `targets` as if it had been sampled."""
        chunks = [
            (index, _part_of(span, slice(at, at + self._chunk)))
            for index, span in enumerate(spans)
            for at in range(0, len(span.tokens), self._chunk)
        ]
        outer = outer_params(self.params)
        images = {
            index: np.asarray(self._programs.embed_images(outer, span.image[None]))[0]
            for index, span in enumerate(spans)
            if span.image is not None and span.start < self.image_tokens
        }
        pools = self._with_room(state.pools, spans)
        scored: list[list[Sampled]] = [[] for _ in spans]
        at = 0
        while at < len(chunks):
            size = self._prefill_size(len(chunks) - at)
            owners, rows = zip(*chunks[at : at + size], strict=True)
            soft = (
                self._soft([images.get(owner) for owner in owners], rows, size) if images else None
            )
            x, pools = self._programs.forward(
                self.params, pools, *self._batch(rows, size, self._chunk), soft
            )
            if any(row.targets for row in rows):
                targets = _padded([row.targets or () for row in rows], size, self._chunk)
                with_top = np.bool(any(row.top_count for row in rows))
                found = jax.device_get(self._programs.score(outer, x, targets, with_top))
                for index, (owner, row) in enumerate(zip(owners, rows, strict=True)):
                    own = [array[index, : len(row.targets or ())] for array in found]
                    own[2:] = [array[:, : row.top_count] for array in own[2:]]
                    scored[owner] += map(Sampled, *(array.tolist() for array in own))
            at += size
        return state._replace(pools=pools), scored

    def insert(
        self,
        state: DecodeState,
        slot: int,
        sampling: Sampling,
        key: Sequence[int],
        tokens: Sequence[int],
        prompt_length: int,
    ) -> DecodeState:
        """`key` is two 32-bit numbers; `tokens`, the prompt and whatever was already generated."""
        row = self._slot(sampling, key, tokens, prompt_length)
        return state._replace(slots=self._programs.insert(state.slots, np.int32(slot), row))

    def generate(self, state: DecodeState, spans: Sequence[Span]) -> tuple[DecodeState, Sampled]:
        """Samples the token after each span of one token. A slot may have several spans: its last
        token, and guesses at those that follow. Rows past `len(spans)` mean nothing."""
        size = next(size for size in self._generate_sizes if size >= len(spans))
        tokens, placement = self._batch(spans, size, 1)
        x, pools = self._programs.forward(
            self.params, self._with_room(state.pools, spans), tokens, placement, None
        )
        most = self._generate_sizes[-1]
        rows = [(span.tokens[0], span.slot, span.start) for span in spans]
        padding = [(0, self.num_slots, 0)] * ((min(most, 8) if size <= 8 else most) - len(rows))
        last_tokens, slot_of_row, positions = np.array(rows + padding, np.int32).T
        logits = self._programs.logits(outer_params(self.params), x, positions)
        slots, sampled = self._programs.sample(
            state.slots,
            logits,
            last_tokens,
            slot_of_row,
            positions,
            self._masks(spans, len(positions)),
        )
        return DecodeState(pools, slots), sampled

    def release(self, state: DecodeState, slot: int) -> DecodeState:
        """Forgets the slot's tokens and settings."""
        return self.insert(state, slot, _IDLE, (0, 0), (), 0)

    def copy_pages(self, state: DecodeState, pairs: Sequence[tuple[int, int]]) -> DecodeState:
        """Copies each pair's first page over its second."""
        pools = self._with_room(state.pools, [Span((), 0, pair) for pair in pairs])
        size = 4 ** math.ceil(math.log(len(pairs), 4))
        sources, targets = np.array(
            [*pairs, *[(0, self.num_pages)] * (size - len(pairs))], np.int32
        ).T
        return state._replace(
            pools=[self._programs.copy_pages(pool, sources, targets) for pool in pools]
        )

    def warm_up(self, state: DecodeState) -> DecodeState:
        """Compiles every program that text requests can need. No page may be in use."""
        state = self.release(state, 0)
        for size in self._prefill_sizes:
            state, _ = self.prefill(state, [Span((0,), 0, (0,), targets=(0,))] * size)
        for size in self._generate_sizes:
            for allowed in (None, np.ones(1, np.uint8)):
                state, _ = self.generate(state, [Span((0,), 0, (0,), allowed=allowed)] * size)
        for power in range(math.ceil(math.log(self.num_slots, 4)) + 1):
            state = self.copy_pages(state, [(0, 0)] * 4**power)
        return jax.block_until_ready(state)

    def _masks(self, spans: Sequence[Span], rows: int) -> np.ndarray | None:
        if all(span.allowed is None for span in spans):
            return None
        masks = np.full((rows, -(-self._shape.vocab_size // 8)), 255, np.uint8)
        for mask, span in zip(masks, spans, strict=False):
            if span.allowed is not None:
                mask[: len(span.allowed)] = span.allowed[: len(mask)]
        return masks

    def _convert(self, model: Decoder, params: Tree) -> Tree:
        dtype = (
            model.config.dtype
            if self.settings.weight_dtype == "auto"
            else self.settings.weight_dtype
        )
        if dtype == "float32" and not model.config.lora_rank:
            return params
        # Block by block, they share one compiled program.
        convert = programs_for(model, self._mesh).convert
        blocks = {
            name: convert(part, dtype) for name, part in params.items() if name.startswith("layer_")
        }
        return blocks | convert(outer_params(params), dtype)

    def _slot(
        self, sampling: Sampling, key: Sequence[int], tokens: Sequence[int], prompt_length: int
    ) -> Slot:
        sizes = self.context, self._shape.vocab_size, self.vocab_size
        return make_slot(sampling, key, tokens, prompt_length, *sizes)

    def _batch(self, spans: Sequence[Span], size: int, length: int) -> tuple[np.ndarray, Placement]:
        starts, lengths = _padded([(span.start, len(span.tokens)) for span in spans], size, 2).T
        table = _padded([span.pages for span in spans], size, self._blocks * self._pages_in_block)
        placement = Placement(starts, lengths, table.reshape(size, self._blocks, -1))
        return _padded([span.tokens for span in spans], size, length), placement

    def _soft(self, images: Sequence[np.ndarray | None], spans: Sequence[Span], size: int) -> Soft:
        vectors = np.zeros((size, self._chunk, self._shape.model_dim), np.float32)
        present = np.zeros(vectors.shape[:2], bool)
        for row, (image, span) in enumerate(zip(images, spans, strict=True)):
            if image is not None:
                part = image[span.start : span.start + self._chunk]
                vectors[row, : len(part)], present[row, : len(part)] = part, True
        return Soft(vectors, present)

    def _prefill_size(self, rows: int) -> int:
        """On the CPU a padding row costs as much as a real one, so a second call may be cheaper."""
        sizes = self._prefill_sizes
        if hardware.on_cpu():
            return max(size for size in sizes if size <= rows + (rows > 1))
        return next((size for size in sizes if size >= rows), sizes[-1])

    def _new_pools(self, pages: int, dtype: str) -> list[Pool]:
        shape = (self._shape.num_kv_heads, pages, self.page_size, self._shape.head_dim)
        return [self._programs.new_pool(shape, dtype, scales) for scales in self._scales]

    def _with_room(self, pools: list[Pool], spans: Sequence[Span]) -> list[Pool]:
        size = held = pools[0][0].data.shape[1]
        needed = max((max(span.pages, default=0) for span in spans), default=0) + 1
        while size < needed:
            size *= 4
        if size > held:
            for index, pool in enumerate(pools):  # In place, to free each old layer in turn.
                pools[index] = self._programs.grow(pool, min(size, self.num_pages))
        return pools

    def _pool_limit(self) -> int:
        enough = self.num_slots * -(-self.context // self.page_size)
        free = hardware.memory(self._mesh.local_devices[0], free=True) * self._mesh.shape["tensor"]
        if self._mesh.is_multi_process:
            free = min(processes.exchange("pool", free))
        fits = int(free * 0.7) // self.page_bytes
        asked = self.settings.num_pages or min(enough, max(fits, 1))
        if min(asked, enough) * self.page_bytes > free:
            raise UserError(
                f"num_pages={asked} needs {asked * self.page_bytes:,} bytes; {free:,} are free."
            )
        return min(asked, enough) if asked > fits else asked

    def _calibrate(self, tokens: Sequence[int]) -> list[Any]:
        """Scales for each channel, from the largest keys and values that `tokens` give."""
        if not len(tokens):
            raise UserError("kv_cache_dtype=int8_static needs calibration_files with some text.")
        window = min(_CALIBRATION_WINDOW, self.context)
        each, starts = -(-window // self.page_size), range(0, len(tokens), window)
        spans = [
            Span(tokens[at : at + window], 0, range(n * each, (n + 1) * each))
            for n, at in enumerate(starts)
        ]
        self.num_pages = each * len(spans)
        pools = self._new_pools(self.num_pages, "float32")
        state, _ = self.prefill(DecodeState(pools, self._slot(_IDLE, (0, 0), (), 0)), spans)
        largest = jax.jit(
            lambda x: scale_for(abs(x).max((1, 2), keepdims=True) * _CALIBRATION_HEADROOM)
        )
        return [tuple(largest(store.data) for store in pool) for pool in state.pools]


_IDLE = Sampling()


def _part_of(span: Span, part: slice) -> Span:
    targets = span.targets and span.targets[part]
    return span._replace(tokens=span.tokens[part], start=span.start + part.start, targets=targets)


def _padded(rows: Sequence[Sequence[int]], count: int, length: int) -> np.ndarray:
    array = np.zeros((count, length), np.int32)
    for index, row in enumerate(rows):
        array[index, : len(row)] = row
    return array
