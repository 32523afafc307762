"""Why a key is not cached, remembered in a table of fixed size."""

from collections.abc import Sequence
from struct import pack

import numpy as np
from numpy.typing import NDArray

from kvferry.managers.segments import Key
from kvferry.metrics.series import MISS_CAUSES, NEVER_SEEN

_CELLS_PER_SLOT = 2
_FEWEST_CELLS = 1 << 16
_CODES = {cause: np.int64(code) for code, cause in enumerate(MISS_CAUSES)}


class Losses:
    """A cell holds a key's hash, with its cause's code mixed into the lowest bits.

    A later loss may take an earlier one's cell, so long-gone keys count as never seen.
    """

    def __init__(self, num_slots: int) -> None:
        size = max(_FEWEST_CELLS, 1 << (_CELLS_PER_SLOT * num_slots - 1).bit_length())
        self._cells, self._mask = np.zeros(size, np.int64), np.int64(size - 1)

    def record(self, keys: Sequence[Key], cause: str) -> None:
        hashes = _hashes(keys)
        self._cells[hashes & self._mask] = hashes ^ _CODES[cause]

    def explain(self, chain: Sequence[Key]) -> dict[str, int]:
        """How many of a chain's missed keys each cause accounts for."""
        hashes = _hashes(chain)
        codes = (self._cells[hashes & self._mask] ^ hashes).tolist()
        counts: dict[str, int] = {}
        explained, limit = 0, len(MISS_CAUSES)
        for place, code in enumerate(codes, start=1):
            # A key stands for its prefix, so all before a known key were seen too.
            if 0 < code < limit:
                cause = MISS_CAUSES[code]
                counts[cause] = counts.get(cause, 0) + place - explained
                explained = place
        counts[NEVER_SEEN] = len(chain) - explained
        return counts

    def clear(self) -> None:
        self._cells[:] = 0


def _hashes(keys: Sequence[Key]) -> NDArray[np.int64]:
    return np.frombuffer(pack(f"{len(keys)}q", *map(hash, keys)), np.int64)
