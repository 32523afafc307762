"""The three strategies, each as the device calls that move one group's blocks one way."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import cycle

import numpy as np
import torch
from numpy.typing import NDArray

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


def _cuts(offsets: Ids, size: int, pool: HostPool) -> NDArray[np.bool_]:
    """For each of these sorted host ranges but the last: whether a DMA must end with it."""
    cuts: NDArray[np.bool_] = offsets[1:] - offsets[:-1] != size
    if offsets.item(0) // pool.piece_bytes != offsets.item(-1) // pool.piece_bytes:
        cuts |= offsets[1:] % pool.piece_bytes == 0
    return cuts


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
            cuts = _cuts(offsets, size.item(), self._pool) | (np.diff(block_ids) != 1)
            starts = np.concatenate(([True], cuts))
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
        places_at, store = at + len(move.block_ids), self._store
        ring = cycle([(stream.copy, stream.launch, *self._ring[stream]) for stream in streams])
        for strip in self._strips:
            copiers = strip.copiers
            for first, count, dmas in self._batches(move.offsets, strip):
                copy, launch, place, buffer = next(ring)
                if store:
                    launch(copiers[place], ids, at + first, places_at, count)
                    for host, size in dmas:
                        copy(host, buffer, size)
                        buffer += size
                else:
                    for host, size in dmas:
                        copy(buffer, host, size)
                        buffer += size
                    launch(copiers[place], ids, places_at, at + first, count)
                yield len(dmas) + 1

    def _batches(self, offsets: Ids, strip: _Strip) -> list[tuple[int, int, list[tuple[int, int]]]]:
        """Each batch's first block, its count, and its DMAs as host address and size.

        A batch ends when the buffer is full, or sooner if its slots are very scattered.
        """
        size, capacity, base = strip.size, strip.capacity, self._pool.address + strip.start
        lasts = [*_cuts(offsets, size, self._pool).nonzero()[0].tolist(), len(offsets) - 1]
        batches, dmas, first, done = [], [], 0, 0
        for last in lasts:
            host = base + offsets.item(done)
            while last + 1 >= first + capacity:
                first += capacity
                dmas.append((host, (first - done) * size))
                batches.append((first - capacity, capacity, dmas))
                host, done, dmas = host + dmas[-1][1], first, []
            if done <= last:
                dmas.append((host, (last + 1 - done) * size))
                done = last + 1
                if len(dmas) == _DMAS_PER_STEP or done == len(offsets):
                    batches.append((first, done - first, dmas))
                    first, dmas = done, []
        return batches


def _split_layers(layers: Sequence[Layer], room: int) -> Iterator[tuple[Layer, ...]]:
    first, size = 0, 0
    for index, layer in enumerate(layers):
        if size + layer.page.size > room:
            yield tuple(layers[first:index])
            first, size = index, 0
        size += layer.page.size
    yield tuple(layers[first:])
