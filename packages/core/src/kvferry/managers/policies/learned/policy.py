"""Evict what is least likely to hit for the time that it would stay, as learned from traffic.

`History` cuts each request into stretches and notes which come back. `HazardModel` learns
from that when a stretch with given features does, and `Ranking` orders segments by the result.
New chunks are admitted only in place of ones worth no more. Until enough prefixes have come
back, everything is worth the same, which is LRU. docs/policies.md has the whole algorithm.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, repeat
from math import inf

import numpy as np

from kvferry.managers.policies.base import Parts, Policy
from kvferry.managers.policies.learned.hazard import HazardModel
from kvferry.managers.policies.learned.history import History, Stretch
from kvferry.managers.policies.learned.outcomes import CAPACITY
from kvferry.managers.policies.learned.ranking import Ranking, appraise
from kvferry.managers.request import Request
from kvferry.managers.segments import Match, Segment

_EVIDENCE = 64
# Each request adds this to all ages, so that they differ even where the clock stands still.
_SECONDS_PER_REQUEST = 0.01
# Work between requests grows with what it covers, so its cost for each request stays level.
_OUTCOMES_PER_REQUEST = 40
_SEGMENTS_PER_REQUEST = 32


class LearnedPolicy(Policy):
    def __init__(self) -> None:
        self._history, self._model = History(), HazardModel()
        self._ranking = Ranking(self._model)
        self._num_chunks = self._num_requests = 0
        self._now = 0.0
        self._refits, self._passes = self._refit_for_ever(), self._rerank_for_ever()

    def divide(self, request: Request, matches: Sequence[Match], now: float) -> Parts:
        if request.policy_state is None:
            request.policy_state = self._arrive(request, now)
        *heads, (_, last) = request.policy_state
        # What a later request has taken over keeps that request's rank.
        newer = [(end, s.rank) for s, _, end in matches if s.rank.born > last.born]
        return [*newer, *heads, (len(request.keys), last)]

    def add(self, segment: Segment) -> None:
        self._num_chunks += segment.size
        self._ranking.add(segment)

    def shrink(self, segment: Segment, count: int) -> None:
        self._num_chunks -= count
        if not segment.size:
            self._ranking.remove(segment)

    def victims(self, newcomer: Stretch | None) -> Iterator[tuple[Segment, int]]:
        # A request that came before the first fit has no worth to compete with.
        for segment in self._ranking.lowest_first((newcomer and newcomer.worth) or inf):
            yield segment, segment.size

    def _arrive(self, request: Request, now: float) -> list[tuple[int, Stretch]]:
        self._num_requests += 1
        self._now = now + self._num_requests * _SECONDS_PER_REQUEST
        parts = self._history.record(request, self._now, len(self._ranking))
        self._history.forget_oldest(self._now, len(self._ranking), self._num_chunks)
        next(self._refits)
        next(self._passes)
        if self._model.is_fitted:
            stretches = [stretch for _, stretch in reversed(parts)]
            worths = appraise(self._model, stretches, np.zeros(len(parts))).tolist()
            for stretch, worth in zip(stretches, accumulate(worths, max), strict=True):
                stretch.worth = worth
        return parts

    def _refit_for_ever(self) -> Iterator[None]:
        outcomes = self._history.outcomes
        while True:
            if self._history.returns >= _EVIDENCE:
                yield from self._model.refit(outcomes.table(), self._now)
                yield from repeat(None, min(outcomes.count, CAPACITY) // _OUTCOMES_PER_REQUEST)
            yield

    def _rerank_for_ever(self) -> Iterator[None]:
        while True:
            yield from self._ranking.rerank(self._now)
            yield from repeat(None, 1 + len(self._ranking) // _SEGMENTS_PER_REQUEST)
