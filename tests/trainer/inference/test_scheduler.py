"""The scheduler under random arrivals, cancellations and exhaustion, on an engine made of lists."""

import collections
import random
import zlib

import numpy as np
import pytest
from meshloop.trainer.inference.sampling import Sampled
from meshloop.trainer.inference.scheduler import Generation, Scheduler
from meshloop.trainer.inference.settings import EngineSettings, Sampling
from meshloop.trainer.inference.windows import pages_in_window


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) % 3


class ListEngine:
    """Each token depends on all that the pages hold, so a page misused changes the output."""

    context, prefill_row = 64, 1

    def __init__(self, settings, windows=None, length_thresholds=()):
        """`windows` has the size of each one's pool."""
        self.settings, self.num_slots = settings, settings.decode_slots
        self.page_size, self.num_pages = settings.page_size, settings.num_pages
        self.prefill_tokens = settings.prefill_tokens or 512
        self.first_pages = self.num_pages // 2 + 1
        self.pool_sizes = {None: self.num_pages} | (windows or {})
        self.windows, self.length_thresholds = list(self.pool_sizes), length_thresholds
        self.pools = {
            window: [[None] * self.page_size for _ in range(size)]
            for window, size in self.pool_sizes.items()
        }

    def init_decode_state(self):
        return frozenset()

    def wait(self, state):
        pass

    def _write(self, span):
        """Each pool gets every token with a digest of all before it. Returns the whole sequence."""
        length = max(span.total, span.start + len(span.tokens))
        passed = sum(length > threshold for threshold in self.length_thresholds)
        source = tuple(span.source.tokens)
        found = self._read(span._replace(pages=span.source.pages), None, 0, len(source))
        assert found == [(position, source) for position in range(len(source))]
        entries = self._read(span, None, 0, span.start)
        for position, token in enumerate(span.tokens, span.start):
            entries.append((token, hash((*entries[-1:], token)), passed, source))
            for window, pool in self.pools.items():
                page, offset = divmod(position, self.page_size)
                pool[span.pages_for(window)[page]][offset] = entries[-1]
                first = max(0, position - window + 1) if window else position
                assert self._read(span, window, first, position + 1) == entries[first:]
        assert all(entry[2:] == (passed, source) for entry in entries)
        return [entry[0] for entry in entries]

    def _read(self, span, window, start, stop):
        places = (divmod(position, self.page_size) for position in range(start, stop))
        return [self.pools[window][span.pages_for(window)[page]][at] for page, at in places]

    def encode(self, state, sources):
        for source in sources:
            for position in range(len(source.tokens)):
                page, offset = divmod(position, self.page_size)
                self.pools[None][source.pages[page]][offset] = position, tuple(source.tokens)
        return state

    def prefill(self, state, spans):
        for span in (span for span in spans if span.tokens):
            self._write(span)
        return state, [[Sampled(0, 0.0, [], [])] * len(span.targets or ()) for span in spans]

    def copy_pages(self, state, pairs, window):
        pool = self.pools[window]
        for (_, target), content in zip(pairs, [list(pool[s]) for s, _ in pairs], strict=True):
            pool[target] = content
        return state

    def insert(self, state, slot, *request):
        assert slot not in state and 0 <= slot < self.num_slots
        return state | {slot}

    def release(self, state, slot):
        return state - {slot}

    def generate(self, state, spans):
        assert all(span.slot in state for span in spans)
        held = list(map(self._write, spans))
        zeros = np.zeros(len(spans))
        return state, Sampled(
            np.array([next_token(tokens) for tokens in held]), zeros, zeros, zeros
        )


def check_pages(scheduler):
    pool, size = scheduler.pool, scheduler.engine.page_size
    owners = collections.Counter(page for item in scheduler.running for page in item.pages)
    read = (page for item in scheduler.running for page in item.copy_from + item.source_pages)
    assert owners + collections.Counter(read) == pool.holders
    assert pool.unfilled <= pool.holders.keys()
    assert len(pool.holders) + pool.available == pool.num_pages
    assert not any(item.pages for item in scheduler.waiting)
    for item in scheduler.running:
        assert all(owners[page] == 1 for page in item.pages[(len(item.tokens) - 1) // size :])
    for place, (window, pool) in enumerate(scheduler.window_pools.items()):
        each = [item.windows.each[place] for item in scheduler.running]
        assert collections.Counter(page for own in each for page in own.held) == pool.holders
        assert len(pool.holders) + pool.available == pool.num_pages
        assert all(len(own.held) <= pages_in_window(window, size) for own in each)


@pytest.mark.parametrize(
    "seed", [*range(230), *(pytest.param(n, marks=pytest.mark.extended) for n in range(230, 400))]
)
def test_no_page_leaks_or_has_two_writers_and_no_request_starves(seed):
    generator = random.Random(seed)
    page_size = generator.choice([1, 2, 4, 16])
    settings = EngineSettings(
        decode_slots=generator.randint(1, 8),
        page_size=page_size,
        num_pages=-(-40 // page_size) * generator.choice([1, 1, 2, 10]),
        speculative_tokens=generator.choice([0, 3]),
        prefix_cache=generator.random() < 0.8,
        prefill_tokens=generator.choice([None, 1, 5]),
    )
    windows = generator.choice([[1], [3], [8], [13], [9, 4]]) if seed >= 150 else []
    sizes = {w: pages_in_window(w, page_size) * generator.choice([1, 2, 20]) for w in windows}
    thresholds = [generator.randint(2, 30)] if seed >= 150 and seed % 3 == 0 else []
    scheduler = Scheduler(ListEngine(settings, sizes, thresholds))
    stem = generator.choices(range(3), k=20)
    live, finished, stalled = [], 0, 0
    for step in range(5000):
        while step < 60 and generator.random() < 0.4:
            prompt = stem[: generator.randint(1, 17)] + generator.choices(
                range(3), k=generator.choice([0, 0, 3])
            )
            sampling = Sampling(
                max_new_tokens=generator.randint(0, 20), prompt_logprobs=generator.random() < 0.1
            )
            live.append(Generation(prompt, len(prompt), sampling))
            scheduler.submit(live[-1])
        oldest = live[0] if live else None
        prefilled = scheduler.statistics.prefilled
        scheduler.dispatch()
        if live and generator.random() < 0.03:
            scheduler.cancel(live.pop(generator.randrange(len(live))))
        advanced = scheduler.collect()
        prefilled = scheduler.statistics.prefilled - prefilled
        assert prefilled <= scheduler.engine.prefill_tokens
        is_prefilling = prefilled and oldest.prefilled
        assert (
            oldest in advanced
            or oldest not in live
            or (settings.prefill_tokens and is_prefilling)
            or ((windows or thresholds) and (advanced or prefilled or stalled < 2))
        )
        stalled = 0 if advanced or prefilled or not live else stalled + 1
        check_pages(scheduler)
        for item in (item for item in advanced if item.finish_reason and item in live):
            expected = item.tokens[: item.prompt_length]
            for _ in range(item.sampling.max_new_tokens):
                expected.append(next_token(expected))
            assert item.tokens == expected
            if item.sampling.prompt_logprobs:
                assert len(item.prompt_logprobs) == item.prompt_length - 1
            live.remove(item)
            finished += 1
        if step >= 60 and not live:
            break
    assert finished and not live and not scheduler.load
    assert scheduler.pool.available == settings.num_pages and not scheduler.state


@pytest.mark.parametrize("seed", range(60))
def test_sources_are_shared_whole_and_outputs_only_under_the_same_source(seed):
    chance = random.Random(seed)
    page_size = chance.choice([1, 4, 16])
    settings = EngineSettings(
        decode_slots=chance.randint(1, 8),
        page_size=page_size,
        num_pages=2 * -(-20 // page_size) * chance.choice([1, 2, 10]),
        speculative_tokens=chance.choice([0, 3]),
        prefix_cache=seed % 5 > 0,
        prefill_tokens=chance.choice([None, 1]),
    )
    scheduler, stem = Scheduler(ListEngine(settings)), chance.choices(range(3), k=20)
    sources = [stem[: chance.choice([1, 4, 16, 17, 20])] for _ in range(30)]
    items = [
        Generation([0], 1, Sampling(max_new_tokens=chance.randint(1, 19)), source=source)
        for source in sources
    ]
    for item in items:
        scheduler.submit(item)
    for _ in range(2000):
        scheduler.dispatch()
        scheduler.collect()
        check_pages(scheduler)
        if not scheduler.load:
            break
    assert all(len(item.tokens) == 1 + item.sampling.max_new_tokens for item in items)
    assert scheduler.pool.available == settings.num_pages
    if settings.prefix_cache and settings.num_pages * page_size >= 400:
        assert scheduler.statistics.prefilled < sum(map(len, sources)) / 2


def test_nine_tenths_of_the_pages_held_hold_real_tokens():
    generator = random.Random(0)
    engine = ListEngine(EngineSettings(decode_slots=16, num_pages=400))
    engine.context = 512
    scheduler = Scheduler(engine)
    for _ in range(60):
        prompt = generator.choices(range(3), k=generator.randint(10, 200))
        scheduler.submit(
            Generation(prompt, len(prompt), Sampling(max_new_tokens=generator.randint(5, 100)))
        )
    while scheduler.load:
        scheduler.dispatch()
        assert len(scheduler.running) == 16 or not scheduler.waiting
        scheduler.collect()
    assert scheduler.statistics.held_tokens / scheduler.statistics.held_room >= 0.9


def test_long_prompts_hold_up_neither_a_stream_nor_another_callers_first_token():
    generator = random.Random(0)
    scheduler = Scheduler(ListEngine(EngineSettings(num_pages=400, prefill_tokens=8)))

    def submit(caller, length, new):
        prompt = generator.choices(range(3), k=length)
        scheduler.submit(
            item := Generation(prompt, length, Sampling(max_new_tokens=new), caller=caller)
        )
        return item

    def step():
        scheduler.dispatch()
        return scheduler.collect()

    stream = submit("stream", 2, 60)
    step()
    for _ in range(100):
        submit("bulk", 50, 10)
    assert all(stream in step() for _ in range(3))
    latecomer = submit("late", 6, 1)
    while not latecomer.finish_reason:
        assert stream in step()
    assert sum(item.caller == "bulk" for item in scheduler.waiting) > 30


@pytest.mark.parametrize("windows", [{}, {6: 24}])
def test_samples_of_one_long_prompt_share_its_prefill(windows):
    settings = EngineSettings(num_pages=400, page_size=4, prefill_tokens=8)
    scheduler = Scheduler(ListEngine(settings, windows))
    prompt = random.Random(0).choices(range(3), k=42)
    for _ in range(5):
        scheduler.submit(Generation(list(prompt), 42, Sampling(max_new_tokens=3)))
    while scheduler.load:
        scheduler.dispatch()
        scheduler.collect()
    assert scheduler.statistics.prefilled == 41


def test_the_next_turn_and_the_next_beam_find_the_window_that_they_need():
    scheduler = Scheduler(ListEngine(EngineSettings(num_pages=400, page_size=4), {6: 6}))

    def prefilled_for(tokens, new):
        before = scheduler.statistics.prefilled
        scheduler.submit(Generation(tokens, len(tokens), Sampling(max_new_tokens=new)))
        while scheduler.load:
            scheduler.dispatch()
            scheduler.collect()
        return scheduler.statistics.prefilled - before

    tokens = random.Random(0).choices(range(3), k=30)
    assert prefilled_for(tokens, 13) == 29 and len(tokens) == 43
    assert prefilled_for([*tokens[:-1], 5], 1) == 0
    assert prefilled_for([*tokens, 0, 1, 2], 1) == 45 - 40
    assert prefilled_for(tokens[:20], 1) == 19  # That part of the window has gone.
