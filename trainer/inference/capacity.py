"""How many pages an engine's pools have."""

import bisect
import collections

from jax.sharding import Mesh

from ..core import hardware
from ..core.arithmetic import cdiv, round_up
from ..core.errors import UserError
from ..core.protocols import Tree
from ..distributed import processes
from ..kernels.page_store import Store
from ..kernels.target import Target
from ..layers.stack import stores_of
from .settings import EngineSettings
from .windows import pages_in_window

_FIRST_CPU_POOL_BYTES = 2**29
_FIXED_CPU_POOL_BYTES = 2**31
_SHARE_OF_FREE_MEMORY = 0.7
_TOKENS_BEING_PREFILLED = 2048

Window = int | None


class CacheLayout:
    """The layers of each window have a pool of pages. Those of None see whole sequences.

    `num_pages` is the size of the widest one. The others have no more than all slots can use.
    """

    def __init__(
        self,
        spec: Tree,
        dtype: str,
        settings: EngineSettings,
        context: int,
        has_source: bool = False,
    ) -> None:
        size = settings.page_size
        context = 2 * round_up(context, size) if has_source else context
        self._settings, self._context = settings, context
        self.page_bytes: collections.Counter[Window] = collections.Counter()
        for store in stores_of(spec):
            self.page_bytes[self.window_of(store)] += size * store.token_bytes(dtype)
        self.windows = sorted(self.page_bytes or [None], key=lambda window: -(window or context))
        """The widest comes first."""
        self.enough = self._enough(self.windows[0])
        """The `num_pages` with which no sequence ever waits."""

    def window_of(self, store: Store) -> Window:
        """One that is nearly as long as the context frees nothing."""
        size = self._settings.page_size
        frees = store.window and pages_in_window(store.window, size) < cdiv(self._context, size)
        return store.window if frees else None

    def pool_sizes(self, num_pages: int) -> dict[Window, int]:
        """Where every layer has a window, the pages of None take no memory."""
        narrower = {window: min(num_pages, self._enough(window)) for window in self.windows[1:]}
        return {None: max(num_pages, self._enough(None)), self.windows[0]: num_pages} | narrower

    def bytes(self, num_pages: int) -> int:
        return sum(n * self.page_bytes[window] for window, n in self.pool_sizes(num_pages).items())

    def pages_within(self, budget: float, most: int) -> int:
        return max(1, bisect.bisect(range(1, most + 1), budget, key=self.bytes))

    def default_pages(self, free: int) -> int:
        return self.pages_within(free * _SHARE_OF_FREE_MEMORY, self.enough)

    def choose_pages(self, mesh: Mesh, parts: int, fixed: bool) -> tuple[int, int]:
        """`num_pages` at first, and at most, for pools that are split into so many `parts`. On the
        CPU, clearing gigabytes takes seconds, so they either grow as they are used or, if `fixed`,
        are modest."""
        on_cpu, most = Target.of(mesh.devices.flat[0]).is_cpu, self._limit(mesh, parts)
        if on_cpu and not fixed:
            return self.pages_within(_FIRST_CPU_POOL_BYTES, most), most
        if on_cpu and not self._settings.num_pages:
            in_a_context = cdiv(self._context, self._settings.page_size)
            most = min(most, max(self.pages_within(_FIXED_CPU_POOL_BYTES, most), in_a_context))
        return most, most

    def _limit(self, mesh: Mesh, parts: int) -> int:
        free = hardware.memory(mesh.local_devices[0], free=True) * parts
        if mesh.is_multi_process:
            free = min(processes.exchange("pool", free))
        asked = self._settings.num_pages or self.default_pages(free)
        if self.bytes(min(asked, self.enough)) > free:
            raise UserError(
                f"num_pages={asked} needs {self.bytes(asked):,} bytes; {free:,} are free."
            )
        fits = self.bytes(asked) <= free * _SHARE_OF_FREE_MEMORY
        return asked if fits else min(asked, self.enough)

    def _enough(self, window: Window) -> int:
        slots, size = self._settings.decode_slots, self._settings.page_size
        whole = slots * cdiv(self._context, size)
        if window is None:
            return whole
        each = pages_in_window(window, size) + cdiv(self._settings.speculative_tokens, size)
        return min(whole, slots * each + cdiv(_TOKENS_BEING_PREFILLED, size))
