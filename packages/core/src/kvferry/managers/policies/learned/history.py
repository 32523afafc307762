"""What requests asked for lately, whether or not it is still cached.

A request's chain is cut into *stretches* with different prospects: what it shares with other
conversations, its own earlier turns, and what is new. A later request takes over the part
that it matches, which ends that stretch's wait and passes on its count of uses.
"""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from math import sqrt
from typing import NamedTuple

from kvferry.managers.policies.learned.outcomes import CAPACITY, NUM_VALUES, Outcomes
from kvferry.managers.request import Request

_NEW, _OWN, _SHARED = range(3)
# How a stretch came about. The last two are what a request that forked left behind.
_STARTED, _EXTENDED, _FORKED, _REPEATED, _MOSTLY_LEFT, _MOSTLY_TAKEN = range(6)

_MOST_OLD_PARTS = 3
_POPULAR_USES = 16
# What is remembered of a small cache's traffic. A key takes 8 bytes.
_LEAST_STRETCHES, _LEAST_KEYS = CAPACITY, 1 << 22


class Stretch:
    __slots__ = ("born", "features", "gap", "hashes", "is_last", "kind", "row", "uses", "worth")

    def __init__(self, hashes: "array[int]", kind: int, uses: int, gap: float, born: float) -> None:
        # Hashes stand in for keys here: a collision can cost a hit, but never gives a wrong one.
        self.hashes = hashes
        self.kind, self.uses, self.gap = kind, uses, gap
        self.born = born  # No two requests have the same.
        self.is_last = False
        self.features = b""
        self.row: int | None = None
        self.worth = 0.0


class _Found(NamedTuple):
    stretch: Stretch
    end: int
    whole: bool


class History:
    def __init__(self) -> None:
        self.outcomes = Outcomes()
        self.returns = 0
        self._by_first_hash: OrderedDict[int, Stretch] = OrderedDict()
        self._num_keys = self._num_requests = 0
        self._watching = True

    def record(self, request: Request, now: float, segments: int) -> list[tuple[int, Stretch]]:
        """Note an arrival at a cache of this many segments. Returns its stretches, by end."""
        # A large cache keeps a stretch for longer than the outcomes would: watch only some.
        self._num_requests += 1
        self._watching = self._num_requests % (1 + 2 * segments // CAPACITY) == 0
        hashes = array("q", map(hash, request.keys[: request.chain_length]))
        found = self._take_over(hashes, request.keys_on_device, now)
        parts = _cut(hashes, found, now)
        _describe(parts, found)
        for _, stretch in reversed(parts):
            self._remember(stretch, now)
        return parts

    def forget_oldest(self, now: float, segments: int, chunks: int) -> None:
        """Keep to a size in proportion to a cache of this many segments and chunks."""
        most_stretches, most_keys = max(_LEAST_STRETCHES, segments), max(_LEAST_KEYS, 4 * chunks)
        while len(self._by_first_hash) > 2 * most_stretches or self._num_keys > most_keys:
            _, stretch = self._by_first_hash.popitem(last=False)
            self._num_keys -= len(stretch.hashes)
            self.outcomes.close(stretch.row, now)
            del stretch.hashes[:]

    def _take_over(self, hashes: "array[int]", on_device: int, now: float) -> list[_Found]:
        found, start = [], 0
        while start < len(hashes) and (stretch := self._by_first_hash.pop(hashes[start], None)):
            length = len(stretch.hashes)
            taken = _shared_length(stretch.hashes, hashes, start)
            start += taken
            loaded = min(taken, max(0, start - on_device))
            self.outcomes.close(stretch.row, now, taken / length, loaded / length)
            self.returns += stretch.kind == _NEW
            self._num_keys -= length
            del stretch.hashes[:taken]
            if stretch.hashes:
                origin = _MOSTLY_TAKEN if 2 * taken > length else _MOSTLY_LEFT
                stretch.features = bytes([origin]) + stretch.features[1:]
                self._remember(stretch, now)
            found.append(_Found(stretch, start, taken == length))
        return found

    def _remember(self, stretch: Stretch, now: float) -> None:
        hashes = stretch.hashes
        if hashes and self._by_first_hash.setdefault(hashes[0], stretch) is stretch:
            self._num_keys += len(hashes)
            stretch.row = None
            if self._watching:
                stretch.row = self.outcomes.open(stretch.features, len(hashes), stretch.born, now)


def _shared_length(ours: "array[int]", chain: "array[int]", start: int) -> int:
    most = min(len(ours), len(chain) - start)
    if ours[most - 1] == chain[start + most - 1]:
        return most
    return bisect_left(range(most), True, key=lambda i: ours[i] != chain[start + i])


def _cut(hashes: "array[int]", found: list[_Found], now: float) -> list[tuple[int, Stretch]]:
    # An earlier request's own turns and its new part are now one stretch.
    runs: list[list[_Found]] = []
    for item in found:
        before = runs[-1][-1].stretch if runs else None
        if before and before.born == item.stretch.born and before.kind != _SHARED:
            runs[-1].append(item)
        else:
            runs.append([item])
    parts, start = [], 0
    for run in runs[-_MOST_OLD_PARTS:]:
        old, end, whole = run[-1]
        # Leaving a chain just where an earlier request did marks a prefix that many share.
        own = run is runs[-1] and old.kind != _SHARED and (old.is_last or not whole)
        waited = now - old.born
        gap = sqrt(old.gap * waited) if old.uses else waited
        stretch = Stretch(hashes[start:end], _OWN if own else _SHARED, old.uses + 1, gap, now)
        parts.append((end, stretch))
        start = end
    if start < len(hashes) or not parts:
        turn = parts[-1][1] if parts and parts[-1][1].kind == _OWN else None
        uses, gap = (turn.uses, turn.gap) if turn else (0, 0.0)
        parts.append((len(hashes), Stretch(hashes[start:], _NEW, uses, gap, now)))
    parts[-1][1].is_last = True
    return parts


def _describe(parts: list[tuple[int, Stretch]], found: list[_Found]) -> None:
    total, known = parts[-1][0], found[-1].end if found else 0
    if not found:
        origin = _STARTED
    elif known == total:
        origin = _REPEATED
    else:
        origin = _EXTENDED if found[-1].whole and found[-1].stretch.is_last else _FORKED
    popular = parts[0][1].kind == _SHARED and parts[0][1].uses >= _POPULAR_USES
    for _, stretch in parts:
        # What this request added says nothing of a prefix that others share.
        private = stretch.kind != _SHARED
        stretch.features = bytes(
            (
                origin if private else _STARTED,
                stretch.kind,
                _octave(stretch.uses),
                _octave(1 + int(stretch.gap)) if stretch.uses else 0,
                _octave(1 + total - known) if private else 0,
                _octave(total) if private else 0,
                _octave(len(stretch.hashes)),
                popular,
            )
        )


def _octave(count: int) -> int:
    return min(count.bit_length(), NUM_VALUES - 1)
