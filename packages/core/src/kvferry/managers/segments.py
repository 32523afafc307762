"""Cached keys, kept as slices of chains rather than one object per chunk.

A key stands for its whole prefix, so two chains that share a key share all keys before it.
A request therefore shares a *leading* part of any segment, and meets that segment at its
first key. The index holds only first keys: one entry per request, not per chunk.
"""

from array import array
from collections.abc import Container, Hashable, Iterator, Sequence
from itertools import compress, count
from operator import ne
from typing import Any, NamedTuple

Key = Hashable

HOLE = -1
"""In place of a slot: the chunk is not cached."""


class Segment:
    """Consecutive keys of one chain, each with its slot or a hole."""

    __slots__ = ("keys", "rank", "size", "slots")

    def __init__(self, keys: list[Key], slots: "array[int]", rank: Any = None) -> None:
        self.keys = keys
        self.slots = slots
        self.size = len(slots) - slots.count(HOLE)
        self.rank = rank  # Belongs to the policy.

    def chunks(self) -> tuple[list[Key], list[int]]:
        """The keys that have a slot, and those slots."""
        if self.size == len(self.keys):
            return self.keys, self.slots.tolist()
        present = [slot != HOLE for slot in self.slots]
        return list(compress(self.keys, present)), list(compress(self.slots, present))

    def cut_tail(self, most: int, floor: int, pinned: Container[int]) -> "Segment":
        """Move up to `most` unpinned chunks, from the end down to `floor`, to a new segment."""
        slots, start, skipped = self.slots, len(self.slots), []
        while start > floor and most:
            start -= 1
            if slots[start] in pinned:
                skipped.append(start)
            elif slots[start] != HOLE:
                most -= 1
        cut = slots[start:]
        slots[start:] = array("i", [HOLE]) * len(cut)
        for position in skipped:
            slots[position], cut[position - start] = cut[position - start], HOLE
        tail = Segment(self.keys[start:], cut, self.rank)
        # The first key stays, even as a hole: the index knows the segment by it.
        end = skipped[0] + 1 if skipped else max(start, 1)
        del self.keys[end:], slots[end:]
        self.size -= tail.size
        return tail


class Match(NamedTuple):
    """A chain's keys from `start` to `end` are the first keys of `segment`."""

    segment: Segment
    start: int
    end: int


class SegmentIndex:
    def __init__(self) -> None:
        self._by_first_key: dict[Key, Segment] = {}

    def __iter__(self) -> Iterator[Segment]:
        return iter(self._by_first_key.values())

    def add(self, segment: Segment) -> None:
        self._by_first_key[segment.keys[0]] = segment

    def remove(self, segment: Segment) -> None:
        if self._by_first_key.get(segment.keys[0]) is segment:
            del self._by_first_key[segment.keys[0]]

    def match(self, chain: Sequence[Key]) -> list[Match]:
        """Every segment that shares keys with `chain`, in chain order."""
        matches, end = [], 0
        # The scan goes on past a miss, as a chain's head can be gone while its tail is cached.
        for start in compress(count(), map(self._by_first_key.__contains__, chain)):
            if start >= end:
                segment = self._by_first_key[chain[start]]
                end = start + _shared_length(segment.keys, chain[start : start + len(segment.keys)])
                matches.append(Match(segment, start, end))
        return matches

    def drop_head(self, match: Match) -> int:
        """Take the matched keys out of their segment. Returns how many had a slot.

        A segment that is left with no chunk leaves the index.
        """
        segment, length = match.segment, match.end - match.start
        self.remove(segment)
        whole = length == len(segment.keys)
        dropped = segment.size if whole else length - segment.slots[:length].count(HOLE)
        segment.size -= dropped
        if segment.size:
            del segment.keys[:length], segment.slots[:length]
            self.add(segment)
        return dropped


def _shared_length(ours: Sequence[Key], theirs: Sequence[Key]) -> int:
    # Bisection would trust that keys are chained. Comparing them all can never give a wrong hit.
    if ours == theirs:
        return len(ours)
    return next(compress(count(), map(ne, ours, theirs)), len(theirs))
