"""The host tier's statistics."""

import time
from array import array
from collections.abc import Callable, Sequence

from kvferry.managers.manager import OffloadingManager
from kvferry.managers.observer import Observer
from kvferry.managers.segments import Key
from kvferry.metrics import series
from kvferry.metrics.losses import Losses
from kvferry.metrics.series import Tally

_NEVER = -1.0


class HostMetrics(Observer):
    def __init__(
        self, manager: OffloadingManager, tally: Tally, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._manager, self._tally, self._clock = manager, tally, clock
        shape = manager.backend.shape
        num_ids = shape.num_rows * shape.ids_per_row
        self._stored_at, self._loaded_at = (array("d", [_NEVER]) * num_ids for _ in range(2))
        self.losses = Losses(num_ids)
        manager.observer = self
        tally.gauge(series.CAPACITY, shape.total_bytes, "host")
        # A counter that first appears with its first event would hide that event from rate().
        for cause in series.MISS_CAUSES:
            tally.count(series.MISS_TOKENS, 0, cause)
        for counter in (series.HIT_TOKENS, series.EVICTIONS):
            tally.count(counter, 0, "host")

    def read_gauges(self) -> None:
        gauge, (filling, read) = self._tally.gauge, self._manager.pinned_shares()
        gauge(series.OCCUPANCY, self._manager.backend.occupancy, "host")
        gauge(series.FILLING, filling)
        gauge(series.BEING_READ, read)
        gauge(series.PINNED, filling + read)

    # On the few dozen slots of a usual call, plain loops take less time than numpy's.

    def stored(self, slots: Sequence[int]) -> None:
        stored_at, loaded_at, now = self._stored_at, self._loaded_at, self._clock()
        for slot in slots:
            stored_at[slot], loaded_at[slot] = now, _NEVER
        self._tally.observe(series.STORE_CHUNKS, (len(slots),))

    def loaded(self, slots: Sequence[int]) -> None:
        stored_at, loaded_at, now = self._stored_at, self._loaded_at, self._clock()
        if waits := [now - stored_at[slot] for slot in slots if loaded_at[slot] == _NEVER]:
            self._tally.observe(series.CHUNK_FIRST_USE, waits)
        for slot in slots:
            loaded_at[slot] = now

    def evicted(self, keys: Sequence[Key], slots: Sequence[int]) -> None:
        tally, stored_at, now = self._tally, self._stored_at, self._clock()
        if idle := [now - at for at in map(self._loaded_at.__getitem__, slots) if at != _NEVER]:
            tally.observe(series.CHUNK_IDLE, idle)
            tally.count(series.CHUNK_EVICTIONS, len(idle), "true")
        tally.observe(series.CHUNK_LIFETIME, [now - stored_at[slot] for slot in slots])
        tally.count(series.CHUNK_EVICTIONS, len(slots) - len(idle), "false")
        tally.count(series.EVICTIONS, len(slots), "host")
        self.losses.record(keys, series.EVICTED)

    def refused(self, keys: Sequence[Key]) -> None:
        self.losses.record(keys, series.NOT_ADMITTED)
