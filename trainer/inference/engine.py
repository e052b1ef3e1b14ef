"""The device side of decoding: fixed-shape, donated state, and no notion of text or requests."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from ..core.arithmetic import cdiv
from ..core.errors import UserError
from ..core.protocols import TakesImages, Tree
from ..kernels import tuning
from ..kernels.quantized import scale_for
from ..layers.stack import map_stores, stores_of, with_stores
from ..models.decoder import Decoder
from ..models.encoder_decoder import EncoderDecoder
from ..models.transformer import InputEmbeddings
from .batches import Batcher, Source, Span, padded
from .capacity import CacheLayout, Window
from .runner import Pool
from .sampling import Sampled, Slot, is_elaborate, make_slot
from .settings import EngineSettings, Sampling
from .weights import for_decoding, or_the_models

_CALIBRATION_HEADROOM = 1.25
_CALIBRATION_WINDOW = 512
_PREFILLS_AT_ONCE = 32
_IDLE = Sampling()


class DecodeState(NamedTuple):
    """The pages of every block, and the sampling state of every slot."""

    pools: list[Pool]
    slots: Slot
    elaborate: frozenset[int] = frozenset()
    """The slots whose sampling has more than a temperature."""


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
        serves: bool = False,
    ) -> None:
        """Ids from `real_vocab_size` on are padding, and are never sampled. An engine that
        `serves` must not keep its streams waiting, for long prefills or for a growing pool's new
        programs."""
        self.settings = settings = settings or EngineSettings()
        self._arch = model.config.architecture
        self.num_slots, self.page_size = settings.decode_slots, settings.page_size
        self.context = settings.decode_context or self._arch.context
        self.vocab_size = real_vocab_size or self._arch.vocab_size
        self.image_tokens = model.image_tokens if isinstance(model, TakesImages) else 0
        self.image_shape = model.image_shape if isinstance(model, TakesImages) else None
        has_source = isinstance(model, EncoderDecoder)
        self.start_token = model.arch.start_token if isinstance(model, EncoderDecoder) else None
        """With one, a prompt is a source for the encoder, and each output starts from this."""
        if has_source and settings.kv_cache_dtype == "int8_static":
            raise UserError("An encoder-decoder takes kv_cache_dtype=int8, but not int8_static.")
        self._runner, self.params = for_decoding(model, params, mesh, settings, self.context)
        self.length_thresholds = model.length_thresholds()
        """A sequence that grows past one of these must be prefilled again, with its new `total`."""
        self._kv_dtype = or_the_models(settings.kv_cache_dtype, model)
        self._layout = CacheLayout(
            self._runner.cache_spec, self._kv_dtype, settings, self.context, has_source
        )
        self.windows = self._layout.windows
        """Each pool's sliding window, the widest first. None is full attention."""
        self._batcher = Batcher(
            self.context,
            self.page_size,
            self.num_slots * (1 + settings.speculative_tokens),
            tuning.packs_weights(mesh.size),
            self.windows,
            bool(self.length_thresholds),
            has_source,
        )
        self.prefill_row = self._batcher.chunk
        batches = 1 if serves else _PREFILLS_AT_ONCE
        self.prefill_tokens = settings.prefill_tokens or batches * self._batcher.most_prefilled
        """How many prompt tokens may come between two decoding steps."""

        self._scales = map_stores(lambda store: None, self._runner.cache_spec)
        if self._kv_dtype == "int8_static":
            self._scales = self._calibrate(calibration_tokens)
        self.first_pages, self.num_pages = self._layout.choose_pages(
            mesh, self._runner.pool_parts, serves
        )
        self.pool_sizes = self._layout.pool_sizes(self.num_pages)
        """The pages for the layers of each window, and under None for those without one."""

    @property
    def page_bytes(self) -> int:
        return self._layout.page_bytes.total()

    @property
    def longest_sequence(self) -> int:
        """The most tokens for which both the context and the pool have room."""
        return min(self.context, self.pool_sizes[None] * self.page_size)

    def init_decode_state(self) -> DecodeState:
        slots = self._runner.new_slots(self._slot(_IDLE, (0, 0), (), 0), self.num_slots)
        return DecodeState(self._new_pools(self.first_pages, self._kv_dtype), slots)

    def encode(self, state: DecodeState, sources: Sequence[Source]) -> DecodeState:
        """Fills the pages of an encoder-decoder's sources."""
        pools = self._grown(state.pools, None, max(max(source.pages) for source in sources))
        for row in self._batcher.source_rows(sources):
            pools = self._runner.cache_sources(self.params, pools, *row)
        return state._replace(pools=pools)

    def prefill(
        self, state: DecodeState, spans: Sequence[Span]
    ) -> tuple[DecodeState, list[list[Sampled]]]:
        """Fills the spans' pages, in order, so a span may read pages that an earlier one fills.
        Returns each of a span's `targets` as if it had been sampled."""
        outer = self.params.outer
        images = {
            index: np.asarray(self._runner.embed_images(outer, span.image[None]))[0]
            for index, span in enumerate(spans)
            if span.image is not None and span.start < self.image_tokens
        }
        pools = self._with_room(state.pools, spans)
        scored: list[list[Sampled]] = [[] for _ in spans]
        chunk = self._batcher.chunk
        for size, owners, rows in self._batcher.prefills(spans):
            embeddings = (
                self._embeddings(list(map(images.get, owners)), rows, size) if images else None
            )
            inputs = self._batcher.arrays(rows, size, chunk)
            x, pools = self._runner.forward(self.params, pools, *inputs, embeddings)
            if any(row.targets for row in rows):
                targets = padded([row.targets or () for row in rows], size, chunk)
                with_top = any(row.top_count for row in rows)
                score = self._runner.score[with_top]
                found = jax.device_get(score(outer, x, inputs[1].lengths, targets, with_top))
                for index, (owner, row) in enumerate(zip(owners, rows, strict=True)):
                    own = [array[index, : len(row.targets or ())] for array in found]
                    own[2:] = [array[:, : row.top_count] for array in own[2:]]
                    scored[owner] += map(Sampled, *(array.tolist() for array in own), strict=True)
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
        elaborate = state.elaborate | {slot} if is_elaborate(sampling) else state.elaborate - {slot}
        slots = self._runner.insert(state.slots, np.int32(slot), row)
        return state._replace(slots=slots, elaborate=elaborate)

    def generate(self, state: DecodeState, spans: Sequence[Span]) -> tuple[DecodeState, Sampled]:
        """Samples the token after each span of one token. A slot may have several spans: its last
        token, and draft tokens for those that follow. Rows past `len(spans)` mean nothing."""
        size = self._batcher.generate_size(len(spans))
        inputs = self._batcher.arrays(spans, size, 1)
        pools = self._with_room(state.pools, spans)
        x, pools = self._runner.forward(self.params, pools, *inputs, None)
        rows = [(span.tokens[0], span.slot, span.start) for span in spans]
        rows += [(0, self.num_slots, 0)] * (size - len(rows))
        program, masks = self._runner.sample[bool(state.elaborate)], self._masks(spans, size)
        slots, sampled = program(state.slots, self.params.outer, x, np.array(rows, np.int32), masks)
        return state._replace(pools=pools, slots=slots), sampled

    def release(self, state: DecodeState, slot: int) -> DecodeState:
        """Forgets the slot's tokens and settings."""
        return self.insert(state, slot, _IDLE, (0, 0), (), 0)

    def wait(self, state: DecodeState) -> None:
        """Returns once the devices have done all that was asked of this state."""
        jax.block_until_ready(state.pools)

    def copy_pages(
        self, state: DecodeState, pairs: Sequence[tuple[int, int]], window: Window = None
    ) -> DecodeState:
        """Copies each pair's first page over its second, in the pool of that window."""
        pools = self._grown(state.pools, window, max(map(max, pairs)))
        size = 4 ** math.ceil(math.log(len(pairs), 4))
        idle = [(0, self.pool_sizes[window])] * (size - len(pairs))
        sources, targets = np.array([*pairs, *idle], np.int32).T
        self._change(pools, window, lambda own: self._runner.copy_pages(own, sources, targets))
        return state._replace(pools=pools)

    def warm_up(self, state: DecodeState) -> DecodeState:
        """Compiles every program that text requests can need. No page may be in use."""
        state = self.release(state, 0)
        for size in self._batcher.source_sizes:
            state = self.encode(state, [Source([0] * size, [0] * cdiv(size, self.page_size))])
        for size, top_count in itertools.product(self._batcher.prefill_sizes, (0, 1)):
            span = Span((0,), 0, (0,), targets=(0,), top_count=top_count)
            state, _ = self.prefill(state, [span] * size)
        masks, kinds = (None, np.ones(1, np.uint8)), (frozenset({0}), state.elaborate)
        for size, allowed, kind in itertools.product(self._batcher.generate_sizes, masks, kinds):
            spans = [Span((0,), 0, (0,), allowed=allowed)] * size
            state, _ = self.generate(state._replace(elaborate=kind), spans)
        powers = range(math.ceil(math.log(self.num_slots, 4)) + 1)
        for power, window in itertools.product(powers, self.windows):
            state = self.copy_pages(state, [(0, 0)] * 4**power, window)
        return jax.block_until_ready(state)

    def _masks(self, spans: Sequence[Span], rows: int) -> np.ndarray | None:
        if all(span.allowed is None for span in spans):
            return None
        masks = np.full((rows, cdiv(self._arch.vocab_size, 8)), 255, np.uint8)
        for mask, span in zip(masks, spans, strict=False):
            if span.allowed is not None:
                mask[: len(span.allowed)] = span.allowed[: len(mask)]
        return masks

    def _slot(
        self, sampling: Sampling, key: Sequence[int], tokens: Sequence[int], prompt_length: int
    ) -> Slot:
        sizes = self.context, self._arch.vocab_size, self.vocab_size
        return make_slot(sampling, key, tokens, prompt_length, *sizes)

    def _embeddings(
        self, images: Sequence[np.ndarray | None], spans: Sequence[Span], size: int
    ) -> InputEmbeddings:
        vectors = np.zeros((size, self._batcher.chunk, self._arch.model_dim), np.float32)
        present = np.zeros(vectors.shape[:2], bool)
        for row, (image, span) in enumerate(zip(images, spans, strict=True)):
            if image is not None:
                part = image[span.start : span.start + self._batcher.chunk]
                vectors[row, : len(part)], present[row, : len(part)] = part, True
        return InputEmbeddings(vectors, present)

    def _new_pools(self, pages: int, dtype: str) -> list[Pool]:
        def new(spec: Any, scales: Any) -> Any:
            own = min(pages, self.pool_sizes[self._layout.window_of(spec)])
            shape = (spec.data.shape[0], own, self.page_size, spec.size)
            return self._runner.new_store(shape, dtype, scales)

        return map_stores(new, self._runner.cache_spec, self._scales)

    def _with_room(self, pools: list[Pool], spans: Sequence[Span]) -> list[Pool]:
        for window in self.windows:
            last = max((max(span.pages_for(window), default=0) for span in spans), default=0)
            pools = self._grown(pools, window, last)
        return pools

    def _grown(self, pools: list[Pool], window: Window, last_page: int) -> list[Pool]:
        if not (places := self._places.get(window)):
            return pools
        if last_page >= (most := self.pool_sizes[window]):
            whose = f"for a window of {window}" if window else "of the engine"
            raise UserError(f"Page {last_page} is outside the pool {whose}, which has {most}.")
        block, [own, *_] = next(iter(places.items()))
        size = held = stores_of(pools[block])[own].num_pages
        while size <= last_page:
            size *= 4
        if size > held:
            self._change(pools, window, lambda own: self._runner.grow(own, min(size, most)))
        return pools

    def _change(self, pools: list[Pool], window: Window, change: Callable[[Pool], Pool]) -> None:
        """Replaces that window's stores. In place, to free each old layer in turn."""
        for block, own in self._places.get(window, {}).items():
            stores = dict(enumerate(stores_of(pools[block])))
            stores |= zip(own, change([stores[place] for place in own]), strict=True)
            pools[block] = with_stores(pools[block], stores.values())

    @functools.cached_property
    def _places(self) -> dict[Window, dict[int, list[int]]]:
        """For each window, the blocks that have it, and which of their stores."""
        places: dict[Window, dict[int, list[int]]] = {}
        for block, spec in enumerate(self._runner.cache_spec):
            for place, store in enumerate(stores_of(spec)):
                own = places.setdefault(self._layout.window_of(store), {})
                own.setdefault(block, []).append(place)
        return places

    def _calibrate(self, tokens: Sequence[int]) -> list[Any]:
        """Scales for each channel, from the largest keys and values that `tokens` give."""
        if not len(tokens):
            raise UserError("kv_cache_dtype=int8_static needs calibration_files with some text.")
        window = min(_CALIBRATION_WINDOW, self.context)
        each, starts = cdiv(window, self.page_size), range(0, len(tokens), window)
        spans = [
            Span(tokens[at : at + window], 0, range(n * each, (n + 1) * each))
            for n, at in enumerate(starts)
        ]
        self.pool_sizes = dict.fromkeys(self.windows, each * len(spans))
        pools = self._new_pools(each * len(spans), "float32")
        state, _ = self.prefill(DecodeState(pools, self._slot(_IDLE, (0, 0), (), 0)), spans)
        largest = jax.jit(
            lambda x: scale_for(abs(x).max((1, 2), keepdims=True) * _CALIBRATION_HEADROOM)
        )
        return map_stores(lambda store: largest(store.data), state.pools)
