"""Run a plan on CPU tensors: one strided torch copy per block, over all layers."""

from collections.abc import Sequence

import torch

from kvferry_kernels.blocks import strided_view
from kvferry_kernels.plan import Side, StridedCopy

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


class _Window:
    """One side of a strided copy, ready to be viewed at any block."""

    def __init__(self, copy: StridedCopy, side: Side, strides: Sequence[int]) -> None:
        word = _WORDS[copy.unit]
        size = word.itemsize
        self._memory = strided_view(side.tensor, side.offset, [(1, size)], word)
        self._shape = [*(loop.extent for loop in copy.loops), copy.run // size]
        self._strides = [*(stride // size for stride in strides), 1]
        self._start, self._step = side.offset // size, side.block_stride // size

    def at(self, block: int) -> torch.Tensor:
        return self._memory.as_strided(self._shape, self._strides, self._start + block * self._step)


class CpuCopier:
    def __init__(self, plan: Sequence[StridedCopy]) -> None:
        self._windows = [
            (
                _Window(copy, copy.source, [loop.source_stride for loop in copy.loops]),
                _Window(copy, copy.destination, [loop.destination_stride for loop in copy.loops]),
            )
            for copy in plan
        ]

    # The cache may have been made in inference mode, on another thread.
    @torch.inference_mode()
    def run(self, ids: torch.Tensor, source_at: int, destination_at: int, count: int) -> None:
        sources = ids[source_at : source_at + count].tolist()
        destinations = ids[destination_at : destination_at + count].tolist()
        for source, destination in self._windows:
            for source_id, destination_id in zip(sources, destinations, strict=True):
                destination.at(destination_id).copy_(source.at(source_id))
