"""Segments in order of worth, without sorting them all at every store.

A pass in the background values every segment at its present age. Segments that came since
wait in a heap, at the worth that they had on arrival. Of equals, the oldest comes first.
"""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush

import numpy as np

from kvferry.managers.policies.learned.hazard import Floats, HazardModel
from kvferry.managers.policies.learned.history import Stretch
from kvferry.managers.policies.learned.outcomes import NUM_FEATURES
from kvferry.managers.segments import Segment

_Entry = tuple[float, int, Segment]

# About a millisecond of work.
_SLICE = 1024


class Ranking:
    def __init__(self, model: HazardModel) -> None:
        self._model = model
        self._serials: dict[Segment, int] = {}
        self._last_serial = 0
        self._passed: Iterator[_Entry] = iter(())
        self._next_passed: _Entry | None = None
        self._heap: list[_Entry] = []
        self._arrived: list[Segment] = []
        self._offered: list[_Entry] = []

    def __len__(self) -> int:
        return len(self._serials)

    def add(self, segment: Segment) -> None:
        self._last_serial += 1
        self._serials[segment] = self._last_serial
        self._arrived.append(segment)

    def remove(self, segment: Segment) -> None:
        del self._serials[segment]

    def lowest_first(self, most_worth: float) -> Iterator[Segment]:
        heap, offered = self._settle(), self._offered
        while True:
            entry = self._next_passed
            from_heap = bool(heap) and (entry is None or heap[0] < entry)
            if from_heap:
                entry = heap[0]
            if entry is None or entry[0] > most_worth:
                return
            if from_heap:
                heappop(heap)
            else:
                self._next_passed = next(self._passed, None)
            if entry[2].size:
                offered.append(entry)
                yield entry[2]

    def rerank(self, now: float) -> Iterator[None]:
        """One pass. Yields between slices."""
        segments, last_serial = list(self._serials), self._last_serial
        serials = np.fromiter(self._serials.values(), np.int64, len(segments))
        worth, born = np.zeros(len(segments)), np.zeros(len(segments))
        for start in range(0, len(segments) if self._model.is_fitted else 0, _SLICE):
            if start:
                yield
            part = slice(start, start + _SLICE)
            stretches = [segment.rank for segment in segments[part]]
            born[part] = [stretch.born for stretch in stretches]
            worth[part] = appraise(self._model, stretches, now - born[part])
        # A request's segments are neighbours here, tail first. A tail cannot hit without its head.
        same_request = born[1:] == born[:-1]
        while (raised := same_request & (worth[:-1] > worth[1:])).any():
            worth[1:][raised] = worth[:-1][raised]
        if len(segments) > _SLICE:
            yield
        order = np.argsort(worth, kind="stable")
        self._passed = ((float(worth[i]), int(serials[i]), segments[i]) for i in order)
        self._next_passed = next(self._passed, None)
        self._heap = [entry for entry in self._settle() if entry[1] > last_serial]
        heapify(self._heap)

    def _settle(self) -> list[_Entry]:
        """Put into the heap what has arrived, and what the last eviction spared."""
        for entry in self._offered:
            if entry[2].size:
                heappush(self._heap, entry)
        for segment in self._arrived:
            if segment.size:
                heappush(self._heap, (segment.rank.worth, self._serials[segment], segment))
        self._offered.clear()
        self._arrived.clear()
        return self._heap


def appraise(model: HazardModel, stretches: list[Stretch], ages: Floats) -> Floats:
    features = np.frombuffer(b"".join([stretch.features for stretch in stretches]), np.uint8)
    return model.worth(features.reshape(-1, NUM_FEATURES), ages)
