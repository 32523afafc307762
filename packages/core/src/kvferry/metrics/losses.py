"""Why a key is not cached, remembered in a table of fixed size."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvferry.managers.segments import Key
from kvferry.metrics.series import MISS_CAUSES

# The low bits of a cell give the cause, and the rest are those of the key's hash.
_CAUSE_BITS = 7
_CELLS_PER_SLOT = 2
_FEWEST_CELLS = 1 << 16


class Losses:
    """A later loss may take an earlier one's cell, so long-gone keys count as never seen."""

    def __init__(self, num_slots: int) -> None:
        self._cells = np.zeros(max(_FEWEST_CELLS, _CELLS_PER_SLOT * num_slots) | 1, np.int64)

    def record(self, keys: Sequence[Key], cause: str) -> None:
        marks = _marks(keys)
        self._cells[marks % len(self._cells)] = marks + MISS_CAUSES.index(cause)

    def explain(self, chain: Sequence[Key]) -> list[tuple[str, int]]:
        """How many of a chain's missed keys each cause accounts for."""
        marks = _marks(chain)
        causes = self._cells[marks % len(self._cells)] ^ marks
        known = np.flatnonzero(causes.view(np.uint64) <= _CAUSE_BITS)
        if not len(known):
            return [(MISS_CAUSES[0], len(chain))]
        # A key stands for its prefix, so all before a known key were seen too.
        counts = np.bincount(causes[known], np.diff(known, prepend=-1))
        counts[0] += len(chain) - 1 - known[-1]
        return [(cause, int(n)) for cause, n in zip(MISS_CAUSES, counts, strict=False) if n]

    def clear(self) -> None:
        self._cells[:] = 0


def _marks(keys: Sequence[Key]) -> NDArray[np.int64]:
    return np.fromiter(map(hash, keys), np.int64, len(keys)) & ~_CAUSE_BITS
