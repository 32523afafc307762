"""Run a plan on CPU tensors: one torch call over all layers, for each run of evenly spaced ids.

Few calls matter more than their own cost suggests: after each, the copying thread must win the
GIL back from the model's.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch

from kvferry_kernels.blocks import Ids, strided_view
from kvferry_kernels.plan import Side, StridedCopy

# torch's index kernels move one element at a time, so the widest element wins.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_SHORTEST_ROW = 512


def _view(copy: StridedCopy, side: Side, strides: Sequence[int]) -> torch.Tensor:
    """One side of the copy as `[block, *loops, word]`."""
    loops = [(loop.extent, stride) for loop, stride in zip(copy.loops, strides, strict=True)]
    axes = [(side.num_blocks, side.block_stride), *loops, (copy.run // copy.unit, copy.unit)]
    return strided_view(side.tensor, side.offset, axes, _WORDS[copy.unit])


def _runs(ids: Ids) -> list[tuple[slice, slice]]:
    """Cut ids where they stop rising evenly. Each run is its places in `ids`, and its ids."""
    gaps = np.diff(ids)
    step = int(gaps[gaps > 0].min()) if (gaps > 0).any() else 1
    bounds = [0, *(np.flatnonzero(gaps != step) + 1).tolist(), len(ids)]
    return [
        (slice(start, end), slice(int(ids[start]), int(ids[end - 1]) + 1, step))
        for start, end in pairwise(bounds)
    ]


class _Copy:
    def __init__(self, copy: StridedCopy) -> None:
        self._source = _view(copy, copy.source, [loop.source_stride for loop in copy.loops])
        self._destination = _view(
            copy, copy.destination, [loop.destination_stride for loop in copy.loops]
        )
        self._rows: torch.Tensor | None = None
        *strides, words = *self._source.stride()[:-1], self._source.shape[-1]
        # If the source is a table of equal runs, as vLLM's pages are, torch gathers by memcpy:
        # 17 against 9 GB/s for 32 KiB pages on two EPYC cores.
        if copy.run >= _SHORTEST_ROW and all(stride % words == 0 for stride in strides):
            self._rows_per_block = strides[0] // words
            self._rows_of_block = torch.zeros(1, dtype=torch.int64)
            for loop in copy.loops:
                steps = torch.arange(loop.extent) * (loop.source_stride // copy.run)
                self._rows_of_block = (self._rows_of_block[:, None] + steps).flatten()
            last = (len(self._source) - 1) * self._rows_per_block + int(self._rows_of_block.max())
            self._rows = self._source.as_strided((last + 1, words), (words, 1))

    def gather(self, ids: torch.Tensor, run: slice) -> None:
        target = self._destination[run]
        if self._rows is not None and target.is_contiguous():
            rows = (ids[:, None] * self._rows_per_block + self._rows_of_block).flatten()
            torch.index_select(self._rows, 0, rows, out=target.view(len(rows), -1))
        else:
            torch.index_select(self._source, 0, ids, out=target)

    def scatter(self, run: slice, ids: torch.Tensor) -> None:
        self._destination.index_put_((ids,), self._source[run])

    def one_by_one(self, sources: torch.Tensor, destinations: torch.Tensor) -> None:
        for source, destination in zip(sources.tolist(), destinations.tolist(), strict=True):
            self._destination[destination].copy_(self._source[source])


class CpuCopier:
    def __init__(self, plan: Sequence[StridedCopy]) -> None:
        self._copies = [_Copy(copy) for copy in plan]
        # torch's index kernels refuse two views of the same bytes.
        self._in_place = any(copy.source.storage == copy.destination.storage for copy in plan)

    # The cache may have been made in inference mode, on another thread.
    @torch.inference_mode()
    def run(self, ids: torch.Tensor, source_at: int, destination_at: int, count: int) -> None:
        sources, destinations = (ids[at : at + count] for at in (source_at, destination_at))
        reads, writes = _runs(sources.numpy()), _runs(destinations.numpy())
        for copy in self._copies:
            if self._in_place or min(len(reads), len(writes)) == count:
                copy.one_by_one(sources, destinations)
            elif len(writes) <= len(reads):
                for places, run in writes:
                    copy.gather(sources[places], run)
            else:
                for places, run in reads:
                    copy.scatter(run, destinations[places])
