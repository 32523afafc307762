"""What a policy must do: order segments. Slots, pins and readiness belong to the manager."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from kvferry.managers.request import Request
from kvferry.managers.segments import Match, Segment


class Policy(ABC):
    """Whenever a request uses the cache, it takes over the keys that it shares with older
    segments, and its chain is cut into new segments as `divide` says."""

    @abstractmethod
    def divide(
        self, request: Request, matches: Sequence[Match], now: float
    ) -> Sequence[tuple[int, Any]]:
        """The end and the rank of each part of the request's keys. The last ends with them."""

    @abstractmethod
    def add(self, segment: Segment) -> None:
        """Track a new segment. A chain's segments arrive tail first."""

    @abstractmethod
    def shrink(self, segment: Segment, count: int) -> None:
        """The segment has lost `count` chunks. It is forgotten when its size reaches 0."""

    @abstractmethod
    def victims(self, request: Request, now: float) -> Iterator[tuple[Segment, int]]:
        """Segments to evict from for this request, each with the most chunks to take from it.

        Ending early refuses the rest of the store. `evicted` is called between items; `add`
        and `shrink` are not.
        """

    def evicted(self, tail: Segment) -> None:  # noqa: B027
        """These chunks were just cut from the last victim."""
