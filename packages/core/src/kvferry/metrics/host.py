"""The host tier's statistics."""

import time
from collections.abc import Callable, Sequence

import numpy as np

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
        self._stored_at, self._loaded_at = np.zeros(num_ids), np.zeros(num_ids)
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

    def stored(self, slots: Sequence[int]) -> None:
        ids = np.array(slots, np.intp)
        self._stored_at[ids], self._loaded_at[ids] = self._clock(), _NEVER
        self._tally.observe(series.STORE_CHUNKS, (len(slots),))

    def loaded(self, slots: Sequence[int]) -> None:
        ids, now = np.array(slots, np.intp), self._clock()
        if len(first := ids[self._loaded_at[ids] == _NEVER]):
            self._tally.observe(series.CHUNK_FIRST_USE, (now - self._stored_at[first]).tolist())
        self._loaded_at[ids] = now

    def evicted(self, keys: Sequence[Key], slots: Sequence[int]) -> None:
        tally, ids, now = self._tally, np.array(slots, np.intp), self._clock()
        loaded_at = self._loaded_at[ids]
        if len(loaded_at := loaded_at[loaded_at != _NEVER]):
            tally.observe(series.CHUNK_IDLE, (now - loaded_at).tolist())
            tally.count(series.CHUNK_EVICTIONS, len(loaded_at), "true")
        tally.observe(series.CHUNK_LIFETIME, (now - self._stored_at[ids]).tolist())
        tally.count(series.CHUNK_EVICTIONS, len(ids) - len(loaded_at), "false")
        tally.count(series.EVICTIONS, len(ids), "host")
        self.losses.record(keys, series.EVICTED)

    def refused(self, keys: Sequence[Key]) -> None:
        self.losses.record(keys, series.NOT_ADMITTED)
