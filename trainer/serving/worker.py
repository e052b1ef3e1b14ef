"""The one thread that drives the engines. Other threads submit work to it, and cancel that."""

import collections
import dataclasses
import functools
import threading
import traceback
from collections.abc import Callable

from ..core.protocols import Record
from ..data.text.tokenizers import Tokenizer
from ..inference.generator import TextGenerator
from ..inference.requests import Answer, Request

Source = Callable[[], tuple[int, TextGenerator]]
"""Returns a checkpoint's step and a generator for it. The worker then drops this function, which
frees any weights that the engines have converted to a narrower dtype."""


@dataclasses.dataclass(eq=False)
class Order:
    """The prompts of one HTTP request. Choices are numbered across all of their samples."""

    requests: list[Request]
    tokenizer: Tokenizer
    """The tokenizer that encoded the prompts."""
    streams: bool
    deliver: Callable[[list[tuple[int, Record]]], None]
    """Gets choices or, in a stream, pieces of them. It is called in the worker's thread."""
    step: int = 0
    """The step of the checkpoint that answers it."""
    is_cancelled: bool = False
    is_outdated: bool = False
    """Another model was swapped in while it waited, so it has to be prepared again."""
    answers: dict[int, Answer] = dataclasses.field(default_factory=dict)
    updates: list[tuple[int, Record]] = dataclasses.field(default_factory=list)


class Worker:
    """Runs the engines in a thread of its own."""

    def __init__(self, source: Source, on_failure: Callable[[], None]) -> None:
        """Compiles every program. `on_failure` is called if the engines cannot be made again."""
        self._on_failure = on_failure
        self._next: collections.deque[Source] = collections.deque(maxlen=1)
        self.step, self.generator = source()
        self._warm_up()
        self._inbox: collections.deque[Order] = collections.deque()
        self._active: list[Order] = []
        self._is_closed = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, order: Order) -> None:
        self._inbox.append(order)
        self._wake.set()

    def swap(self, source: Source) -> None:
        """New orders wait until the running ones have ended on the old weights."""
        self._next.append(source)
        self._wake.set()

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self._is_closed:
                self._wake.clear()
                if self._next and not self._active:
                    self._renew()
                if self._active or self._inbox:
                    self._advance_or_fail()
                else:
                    self._wake.wait()
        finally:
            if not self._is_closed:
                self._on_failure()

    def _renew(self) -> None:
        """Swaps in the next generator. It has new pages, so no cached prefix survives."""
        for scheduler in self.generator.schedulers:
            scheduler.free()
        before = self.generator.tokenizer
        self.step, self.generator = self._next.pop()()
        if self.generator.tokenizer is not before:  # It is another model, with other programs.
            self._warm_up()

    def _warm_up(self) -> None:
        for scheduler in self.generator.schedulers:
            scheduler.state = scheduler.engine.warm_up(scheduler.state)

    def _advance_or_fail(self) -> None:
        try:
            self._advance()
        except Exception as error:
            # The message is left out, since it might quote a prompt.
            traceback.print_tb(error.__traceback__)
            failure = {"error": f"The engine failed: {type(error).__name__}."}
            for order in self._active:
                order.deliver([(0, failure)])
            self._active = []
            self.generator.restart()

    def _advance(self) -> None:
        while self._inbox and not self._next:
            self._start(self._inbox.popleft())
        for order in self._active:
            while order.is_cancelled and order.answers:
                order.answers.popitem()[1].cancel()
        self.generator.step()
        for order in self._active:
            for first, answer in list(order.answers.items()):
                if answer.result:
                    del order.answers[first]
                    if not order.streams:
                        order.updates += enumerate(
                            answer.result.get("samples", [answer.result]), first
                        )
            if order.updates:
                updates, order.updates = order.updates, []
                order.deliver(updates)
        self._active = [order for order in self._active if order.answers]

    def _start(self, order: Order) -> None:
        def on_piece(first: int, sample: int, piece: Record) -> None:
            order.updates.append((first + sample, piece))

        if order.tokenizer is not self.generator.tokenizer:
            order.is_outdated = True
            order.deliver([])
            return
        order.step = self.step
        self._active.append(order)
        for number, request in enumerate(order.requests):
            first = number * request.sampling.num_samples
            listener = functools.partial(on_piece, first) if order.streams else None
            order.answers[first] = self.generator.start(
                dataclasses.replace(request, caller=order), listener
            )
