"""The three strategies, each as the device calls that move one group's blocks one way."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch

from kvferry.errors import SettingError
from kvferry_kernels.blocks import Blocks, Ids, Layer
from kvferry_kernels.devices.base import Device, Stream
from kvferry_kernels.plan import StridedCopy, plan_copy
from kvferry_kernels.pool import HostPool
from kvferry_kernels.transfers.base import Located

# On device memory, enough programs to fill any GPU. On host memory, each holds its SM for the
# whole transfer, and a few keep the link busy. Neither figure has been tuned on a GPU.
DEVICE_PROGRAMS = 1024
_HOST_PROGRAMS = 16

_DMAS_PER_STEP = 64
_MOST_DMAS_PER_BLOCK = 1 << 16


class Route(ABC):
    @abstractmethod
    def ids(self, move: Located) -> list[Ids]:
        """What this move's kernels must find on the device."""

    @abstractmethod
    def steps(
        self, move: Located, streams: Sequence[Stream], ids: torch.Tensor, at: int
    ) -> Iterator[int]:
        """Queue the move in short steps, and yield each one's number of device calls.

        The move's ids start at `ids[at]`.
        """


def _plan(cache: Blocks, other: Blocks, store: bool) -> list[StridedCopy]:
    return plan_copy(cache, other) if store else plan_copy(other, cache)


def host_plan(cache: Blocks, pool: HostPool, group: int, store: bool) -> list[StridedCopy]:
    return _plan(cache, pool.as_blocks(group, cache), store)


def _run_starts(
    offsets: Ids, size: int, pool: HostPool
) -> "np.ndarray[tuple[int], np.dtype[np.bool]]":
    """Which of these sorted host ranges cannot share a DMA with the one before."""
    starts = np.ones(len(offsets), dtype=bool)
    starts[1:] = (offsets[1:] - offsets[:-1] != size) | (offsets[1:] % pool.piece_bytes == 0)
    return starts


class KernelRoute(Route):
    """One kernel reads or writes host memory itself. The least latency, but it holds SMs."""

    def __init__(
        self, cache: Blocks, pool: HostPool, group: int, store: bool, device: Device
    ) -> None:
        self._store = store
        self._grain = pool.grain(group, cache.block_bytes)
        self._copier = device.copier(host_plan(cache, pool, group, store), _HOST_PROGRAMS)

    def ids(self, move: Located) -> list[Ids]:
        host_ids = move.offsets // self._grain
        return [move.block_ids, host_ids] if self._store else [host_ids, move.block_ids]

    def steps(
        self, move: Located, streams: Sequence[Stream], ids: torch.Tensor, at: int
    ) -> Iterator[int]:
        count = len(move.block_ids)
        streams[0].launch(self._copier, ids, at, at + count, count)
        yield 1


class DmaRoute(Route):
    """One DMA for each run that is contiguous on both sides. It needs no SM at all."""

    def __init__(self, cache: Blocks, pool: HostPool, group: int, store: bool) -> None:
        self._pool, self._store = pool, store
        copies = host_plan(cache, pool, group, store=True)
        if (count := sum(copy.size // copy.run for copy in copies)) > _MOST_DMAS_PER_BLOCK:
            raise SettingError(
                f"transfer.strategy=dma would need {count} copies for each block of this cache. "
                "Use transfer.strategy=auto."
            )
        while any(copy.loops for copy in copies):
            copies = [part for c in copies for part in (c.unrolled(0) if c.loops else [c])]
        self._runs = [
            (copy.source.address, copy.source.block_stride, copy.destination.address, copy.run)
            for copy in copies
        ]

    def ids(self, move: Located) -> list[Ids]:
        return []

    def steps(
        self, move: Located, streams: Sequence[Stream], ids: torch.Tensor, at: int
    ) -> Iterator[int]:
        dmas = self._dmas(move)
        for first in range(0, len(dmas), _DMAS_PER_STEP):
            step = dmas[first : first + _DMAS_PER_STEP].tolist()
            # Two streams, so that one sets up its next DMA while the other has the link.
            for place, stream in enumerate(streams):
                for destination, source, size in step[place :: len(streams)]:
                    stream.copy(destination, source, size)
            yield len(step)

    def _dmas(self, move: Located) -> Ids:
        block_ids, offsets = move.block_ids, move.offsets
        device, stride, host, size = np.array(self._runs).T[:, None, :]
        counts = np.ones_like(block_ids)
        if len(self._runs) == 1 and stride == size:
            # Whole blocks lie back to back in the cache, so neighbours on both sides can join.
            starts = _run_starts(offsets, size.item(), self._pool)
            starts[1:] |= np.diff(block_ids) != 1
            counts = np.diff(np.flatnonzero(starts), append=len(starts))
            block_ids, offsets = block_ids[starts], offsets[starts]
        sides = [host + offsets[:, None], device + block_ids[:, None] * stride]
        columns = [*(sides if self._store else sides[::-1]), size * counts[:, None]]
        return np.stack(columns, axis=-1).reshape(-1, 3)


class _Strip:
    """Consecutive layers whose pages of one block fit a staging buffer. Usually all of them."""

    def __init__(
        self,
        cache: Blocks,
        start: int,
        store: bool,
        device: Device,
        buffers: Sequence[torch.Tensor],
    ) -> None:
        self.start, self.size = start, cache.block_bytes
        self.capacity = len(buffers[0]) // self.size
        self.copiers = [
            device.copier(_plan(cache, cache.packed_in(buffer), store), DEVICE_PROGRAMS)
            for buffer in buffers
        ]


class StagedRoute(Route):
    """A kernel gathers into, or scatters from, a staging buffer; one DMA moves each run of slots.

    Each buffer of the ring belongs to one stream, so stream order alone keeps its uses apart,
    while one buffer's kernel overlaps the other's DMA.
    """

    def __init__(
        self,
        cache: Blocks,
        pool: HostPool,
        store: bool,
        device: Device,
        ring: dict[Stream, torch.Tensor],
    ) -> None:
        self._pool, self._store = pool, store
        self._ring = {
            stream: (i, buffer.data_ptr()) for i, (stream, buffer) in enumerate(ring.items())
        }
        buffers, start = list(ring.values()), 0
        self._strips = []
        for layers in _split_layers(cache.layers, len(buffers[0])):
            self._strips.append(
                _Strip(Blocks(layers, cache.num_blocks), start, store, device, buffers)
            )
            start += self._strips[-1].size
        self._places = np.arange(max(strip.capacity for strip in self._strips))

    def ids(self, move: Located) -> list[Ids]:
        return [move.block_ids, self._places[: len(move.block_ids)]]

    def steps(
        self, move: Located, streams: Sequence[Stream], ids: torch.Tensor, at: int
    ) -> Iterator[int]:
        total, turn = len(move.block_ids), 0
        ring = [(stream, *self._ring[stream]) for stream in streams]
        for strip in self._strips:
            for first, count, dmas in self._batches(move.offsets, strip):
                stream, place, buffer = ring[turn % len(ring)]
                turn += 1
                if self._store:
                    stream.launch(strip.copiers[place], ids, at + first, at + total, count)
                    for staged, host, size in dmas:
                        stream.copy(host, buffer + staged, size)
                else:
                    for staged, host, size in dmas:
                        stream.copy(buffer + staged, host, size)
                    stream.launch(strip.copiers[place], ids, at + total, at + first, count)
                yield len(dmas) + 1

    def _batches(
        self, offsets: Ids, strip: _Strip
    ) -> Iterator[tuple[int, int, list[tuple[int, int, int]]]]:
        """Each batch's first block, its count, and its DMAs as (staging offset, host, size)."""
        total = len(offsets)
        starts = _run_starts(offsets, strip.size, self._pool)
        # A batch ends when the buffer is full, or sooner if its slots are very scattered.
        starts[:: strip.capacity] = True
        runs = np.flatnonzero(starts)
        opens = runs % strip.capacity == 0
        opens[::_DMAS_PER_STEP] = True
        first_runs, firsts = np.flatnonzero(opens), runs[opens]
        staged = (runs - firsts[opens.cumsum() - 1]) * strip.size
        hosts = offsets[runs] + (self._pool.address + strip.start)
        sizes = (np.concatenate((runs[1:], (total,))) - runs) * strip.size
        dmas = list(zip(staged.tolist(), hosts.tolist(), sizes.tolist(), strict=True))
        blocks, spans = pairwise([*firsts.tolist(), total]), pairwise([*first_runs.tolist(), None])
        for (first, end), (first_run, end_run) in zip(blocks, spans, strict=True):
            yield first, end - first, dmas[first_run:end_run]


def _split_layers(layers: Sequence[Layer], room: int) -> Iterator[tuple[Layer, ...]]:
    first, size = 0, 0
    for index, layer in enumerate(layers):
        if size + layer.page.size > room:
            yield tuple(layers[first:index])
            first, size = index, 0
        size += layer.page.size
    yield tuple(layers[first:])
