"""Continuous batching: which sequence gets a slot and pages, step by step. It holds no tensor."""

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from ..core.arithmetic import cdiv, round_up
from ..core.errors import UserError
from .engine import Engine
from .generation import Generation
from .pages import PagePool, page_keys
from .settings import Sampling
from .sources import Sources, as_bytes
from .windows import Windows, pages_in_window

Copies = dict[int | None, list[tuple[int, int]]]
"""For the pool of each window, pairs of a page and the page that it is to be copied to."""


class ContextExceeded(UserError):
    """A prompt is too long for the model."""


@dataclasses.dataclass
class Statistics:
    """Counts of what the scheduler has done."""

    steps: int = 0
    prefilled: int = 0
    reused: int = 0
    preemptions: int = 0
    draft_tokens_accepted: int = 0
    held_room: int = 0
    """Token places in the running sequences' pages, summed over steps."""
    held_tokens: int = 0


class Scheduler:
    """Each step prefills a bounded number of tokens, and then decodes every sequence that is ready.

    When pages run out the newest sequence is preempted, so the oldest always advances, and every
    sequence becomes the oldest in time.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine, self.state = engine, engine.init_decode_state()
        pools = {w: PagePool(n, min(n, engine.first_pages)) for w, n in engine.pool_sizes.items()}
        self.pool = pools[None]
        self.window_pools = {window: pool for window, pool in pools.items() if window}
        self.pools = [pools[window] for window in engine.windows]
        """Those that take memory. `pool` may only keep track of what sequences share."""
        self._sources = Sources(self.pool, engine.page_size, engine.settings.prefix_cache)
        self.waiting: collections.deque[Generation] = collections.deque()
        self.running: list[Generation] = []
        self.statistics = Statistics()
        self._free_slots = list(reversed(range(engine.num_slots)))
        self._in_flight: tuple[list[tuple[Generation, list[int]]], Any] = ([], None)
        self._only_scored: list[Generation] = []
        self._turns = itertools.count(1)

    @property
    def load(self) -> int:
        return len(self.waiting) + len(self.running)

    def check(self, prompt_length: int, max_new_tokens: int, source_length: int = 0) -> None:
        """Refuses a request that could never finish."""
        engine = self.engine
        if not prompt_length:
            raise UserError("The prompt is empty: it has 0 tokens, and decoding needs at least 1.")
        if prompt_length + bool(max_new_tokens) > engine.context:
            raise ContextExceeded(
                f"The prompt has {prompt_length} tokens, "
                f"which leaves no room in the context of {engine.context}."
            )
        if source_length > engine.context:
            raise ContextExceeded(
                f"The prompt has {source_length} tokens, more than decode_context "
                f"({engine.context})."
            )
        pages = self._pages_for(min(prompt_length + max_new_tokens, engine.context) - 1)
        pages += self._pages_for(source_length)
        for window, size in engine.pool_sizes.items():
            if (needed := self._held_at_once(pages, window)) > size:
                raise UserError(
                    f"{source_length or prompt_length} prompt tokens and {max_new_tokens} new ones "
                    f"need {needed} pages of {engine.page_size} tokens, but the pool has {size} "
                    "(num_pages)."
                )

    def submit(self, generation: Generation, urgent: bool = False) -> None:
        """`urgent` is for the next part of work that was already running."""
        self.check(
            generation.prompt_length, generation.sampling.max_new_tokens, len(generation.source)
        )
        (self.waiting.appendleft if urgent else self.waiting.append)(generation)

    def cancel(self, generation: Generation) -> None:
        if generation.slot is not None:
            self._retire(generation)
        elif generation in self.waiting:
            self.waiting.remove(generation)

    def free(self) -> None:
        """Gives the devices' memory back. Only `check` works after this."""
        self.state = self.engine.params = None  # type: ignore[assignment]

    def dispatch(self) -> None:
        """Starts a step. Other engines' steps may be started before `collect` waits for it."""
        self._extend_or_preempt()
        self._admit()
        if sources := self._sources.pending:
            self.statistics.prefilled += self._sources.pending_tokens()
            self.state, self._sources.pending = self.engine.encode(self.state, sources), []
        self._prefill()
        ready = [item for item in self.running if item.prefilled is None]
        # Sequences of like length stand together, because attention reads them together.
        batch = [
            (item, self._propose_draft(item)) for item in sorted(ready, key=lambda g: len(g.tokens))
        ]
        spans = [span for item, draft_tokens in batch for span in item.next_spans(draft_tokens)]
        if spans:
            self.state, sampled = self.engine.generate(self.state, spans)
            self._in_flight = batch, sampled
            self.statistics.steps += 1
            self.statistics.held_tokens += sum(len(item.tokens) for item in ready)
            self.statistics.held_room += sum(len(g.pages) for g in ready) * self.engine.page_size

    def collect(self) -> list[Generation]:
        """Waits for the step, and returns the sequences that advanced or finished."""
        (batch, sampled), self._in_flight = self._in_flight, ([], None)
        advanced, self._only_scored = self._only_scored, []
        if not batch:  # Or prefills would queue up on the devices, ahead of whoever comes next.
            self.engine.wait(self.state)
        rows = list(zip(*(array.tolist() for array in sampled), strict=True)) if batch else []
        at = 0
        for item, draft_tokens in batch:
            own, at = rows[at : at + 1 + len(draft_tokens)], at + 1 + len(draft_tokens)
            if item.slot is None:
                continue
            # A draft token is accepted only if it is the sampled one, so it changes no output.
            for draft, row in zip([*draft_tokens, None], own, strict=True):
                self._append(item, *row)
                if item.finish_reason or item.tokens[-1] != draft:
                    break
                self.statistics.draft_tokens_accepted += 1
            if item.finish_reason:
                self._retire(item)
            elif self._thresholds_passed(item) > item.thresholds_passed:
                self._retire(item)
                self.waiting.appendleft(item)
            else:
                self._trim(item, len(item.tokens))
            advanced.append(item)
        return advanced

    def _append(self, item: Generation, token: int, logprob: float, *top: list[Any]) -> None:
        item.tokens.append(token)
        item.logprobs.append(logprob)
        if item.sampling.top_logprobs:
            item.top_logprobs.append(_top_pairs(item.sampling, *top))
        is_complete = item.grammar and item.grammar.advance(token)
        if is_complete or token in (item.sampling.eos_ids or ()):
            item.finish_reason = "stop"
        elif len(item.tokens) >= self._length_limit(item):
            item.finish_reason = "length"

    def _extend_or_preempt(self) -> None:
        for item in list(self.running):
            while item.slot is not None and not self._extend(item):
                self.waiting.appendleft(self.running[-1])
                self._retire(self.running[-1])
                self.statistics.preemptions += 1

    def _extend(self, item: Generation) -> bool:
        """Returns whether it now has the pages to advance."""
        if item.prefilled is None:
            return self._cover(item, len(item.tokens)) == len(item.tokens)
        return item.windows.cover(item.room_to_advance) == item.room_to_advance

    def _cover(self, item: Generation, length: int) -> int:
        """Takes pages for so many tokens, while there are any. Returns how many have room."""
        while len(item.pages) < self._pages_for(length) and self.pool.available:
            item.pages.append(self.pool.take())
        return item.windows.cover(min(length, len(item.pages) * self.engine.page_size))

    def _admit(self) -> None:
        """Gives out slots and pages, first to the callers that have the fewest."""
        if not (self.waiting and self._free_slots):
            return
        held = collections.Counter(item.caller for item in self.running)
        queues: dict[Any, collections.deque[Generation]] = {}
        for item in self.waiting:
            queues.setdefault(item.caller, collections.deque()).append(item)
        most_encoded = self.engine.prefill_tokens
        while queues and self._free_slots and self._sources.pending_tokens() < most_encoded:
            caller = min(queues, key=held.__getitem__)
            item = queues[caller].popleft()
            if not self._allocate(item):
                break
            item.slot = self._free_slots.pop()
            self.waiting.remove(item)
            self.running.append(item)
            held[caller] += 1
            if not queues[caller]:
                del queues[caller]

    def _allocate(self, item: Generation) -> bool:
        """Returns whether the pool had room. Pages are shared even before they are filled."""
        item.thresholds_passed = self._thresholds_passed(item)
        size, known, keys = self.engine.page_size, len(item.tokens) - 1, self._keys(item)
        found = [] if item.must_score else self.pool.look_up(keys)
        self.pool.hold(found)
        # A partial page will be written to, so it is copied, not shared.
        shared, partial = found[: known // size], found[known // size :]
        needed = self._pages_for(item.room_to_start) - len(shared)
        source = self._sources.hold_cached(item.source)
        unencoded = self._pages_for(len(item.source)) - len(source)
        if needed + unencoded > self.pool.available:
            self.pool.drop(partial)
            partial = []
        # Some room stays free for the running sequences, or the newcomer would be preempted.
        spare = cdiv(len(self.running), 2)
        has_room = needed + unencoded + spare <= self.pool.available
        if not (has_room and self._windows_have_room(needed, spare)):
            self.pool.drop(source + shared + partial)
            return False
        item.source_pages = source or self._sources.add(item.source)
        item.pages = shared + [self.pool.take() for _ in range(needed)]
        item.prefilled, item.copy_from, item.page_keys, item.new_pages = 0, partial, keys, needed
        item.windows = Windows(self.window_pools, size)
        self.pool.unfilled.update(item.pages[len(shared) : self._pages_for(known)])
        self.pool.remember(keys, item.pages)
        if item.must_score:
            item.prompt_logprobs, item.prompt_top_logprobs = [], []
        return True

    def _windows_have_room(self, needed: int, spare: int) -> bool:
        """Their pages are taken later, so those that other prefills have yet to take count too."""
        for place, (window, pool) in enumerate(self.window_pools.items()):
            promised = sum(
                max(0, self._held_at_once(x.new_pages, window) - len(x.windows.each[place].held))
                for x in self.running
                if x.prefilled is not None
            )
            if self._held_at_once(needed, window) + promised + spare > pool.available:
                return False
        return True

    def _prefill(self) -> None:
        """Takes each caller's oldest prompt before anyone's second, and those in rotation."""
        ahead: collections.Counter[Any] = collections.Counter()
        rank = {}
        for item in (item for item in self.running if item.prefilled is not None):
            rank[item] = ahead[item.caller], item.prefilled_at
            ahead[item.caller] += 1
        budget, row, spans = self.engine.prefill_tokens, self.engine.prefill_row, {}
        copies: Copies = collections.defaultdict(list)
        for item in sorted(rank, key=rank.__getitem__):
            start = self._skip_filled(item, copies)
            end = min(len(item.tokens) - 1, start + max(budget, 0))
            wanted = min(end + 1, item.room_to_start)
            if (room := item.windows.cover(wanted)) < wanted:
                end = room - 1
            if end > start or end == len(item.tokens) - 1:
                spans[item] = item.span(start, end)
                budget -= round_up((end - start), row)
                self._mark_filled(item, start, end)
        scored: Sequence[Any] = ()
        if spans:
            self.state, scored = self.engine.prefill(self.state, list(spans.values()))
        for window, pairs in copies.items():
            self.state = self.engine.copy_pages(self.state, pairs, window)
        for item in rank:  # Not sooner, or a later span might take a page that this one reads.
            item.windows.slide(item.prefilled or 0, item.room_to_advance)
        for (item, span), rows in zip(spans.items(), scored, strict=True):
            if span.targets and item.prompt_logprobs is not None:
                item.prompt_logprobs += [row[1] for row in rows]
                item.prompt_top_logprobs += [_top_pairs(item.sampling, *row[2:]) for row in rows]
            if item.prefilled == len(item.tokens) - 1:
                self._start_decoding(item)

    def _skip_filled(self, item: Generation, copies: Copies) -> int:
        """Where its prefill goes on: past the pages that other sequences have filled."""
        size, known, at = self.engine.page_size, len(item.tokens) - 1, item.prefilled or 0
        if item.must_score:
            return at
        page = at // size
        while page < known // size and item.pages[page] not in self.pool.unfilled:
            page += 1
        page = item.windows.skip(item.page_keys, at // size, page)
        at = max(at, page * size)
        if page == known // size and set(item.copy_from) - self.pool.unfilled:
            in_windows = item.windows.copies(item.page_keys, item.room_to_start)
            if in_windows is not None:
                copies[None].append((item.copy_from[0], item.pages[page]))
                for window, pair in in_windows.items():
                    copies[window].append(pair)
                at = known
        self.statistics.reused += at - (item.prefilled or 0)
        item.prefilled = at
        return at

    def _mark_filled(self, item: Generation, start: int, end: int) -> None:
        size = self.engine.page_size
        last = len(item.pages) if end == len(item.tokens) - 1 else end // size
        self.pool.unfilled.difference_update(item.pages[start // size : last])
        item.windows.remember(item.page_keys, start // size, last)
        self.statistics.prefilled += end - start
        item.prefilled, item.prefilled_at = end, next(self._turns)

    def _start_decoding(self, item: Generation) -> None:
        self.pool.drop(item.copy_from)
        item.prefilled, item.copy_from = None, []
        if item.sampling.max_new_tokens:
            request = item.sampling, item.key, item.tokens, item.prompt_length
            self.state = self.engine.insert(self.state, item.slot or 0, *request)
        else:
            item.finish_reason = "length"
            self._retire(item)
            self._only_scored.append(item)

    def _propose_draft(self, item: Generation) -> list[int]:
        """What followed the sequence's last tokens when they occurred before, as pages allow."""
        tokens = item.tokens
        ahead = self.engine.length_thresholds[item.thresholds_passed :]
        longest = min(self._length_limit(item) - 1, *ahead[:1], self.engine.context)
        count = min(self.engine.settings.speculative_tokens, longest - len(tokens))
        draft_tokens = item.draft(count) if count > 0 and not item.grammar else []
        if not draft_tokens:
            return []
        return draft_tokens[: self._cover(item, len(tokens) + len(draft_tokens)) - len(tokens)]

    def _retire(self, item: Generation) -> None:
        assert item.slot is not None
        if item.prefilled is None:
            self.pool.remember(keys := self._keys(item), item.pages)
            item.windows.remember(keys, 0, len(keys))
        self.pool.drop(item.copy_from)
        self._trim(item, 0)
        self.pool.drop(item.source_pages)
        self.state = self.engine.release(self.state, item.slot)
        self._free_slots.append(item.slot)
        self.running.remove(item)
        item.slot, item.prefilled, item.copy_from, item.source_pages = None, None, [], []

    def _trim(self, item: Generation, length: int) -> None:
        keep = self._pages_for(length)
        self.pool.drop(item.pages[keep:])
        del item.pages[keep:]
        item.windows.slide(length - 1, length)

    def _keys(self, item: Generation) -> list[bytes]:
        """The last token has not been through the model, so it is in no page."""
        if not self.engine.settings.prefix_cache:
            return []
        pixels = b"" if item.image is None else item.image.tobytes()
        context = bytes([item.thresholds_passed]) + as_bytes(item.source) + pixels
        return page_keys(item.tokens[:-1], self.engine.page_size, context)

    def _thresholds_passed(self, item: Generation) -> int:
        return bisect.bisect_left(self.engine.length_thresholds, len(item.tokens))

    def _held_at_once(self, pages: int, window: int | None) -> int:
        """Of a sequence's pages, in the pool of that window."""
        return min(pages, pages_in_window(window, self.engine.page_size)) if window else pages

    def _length_limit(self, item: Generation) -> int:
        return min(item.prompt_length + item.sampling.max_new_tokens, self.engine.context)

    def _pages_for(self, tokens: int) -> int:
        return cdiv(tokens, self.engine.page_size)


def _top_pairs(sampling: Sampling, tokens: Any, logprobs: Any) -> list[tuple[int, float]]:
    pairs = (
        (tokens[rank], logprobs[rank]) for rank in range(min(sampling.top_logprobs, len(tokens)))
    )
    return [pair for pair in pairs if pair[1] > -1e30]
