"""One rank's host memory, and where each chunk's blocks lie in it."""

import mmap
from math import gcd, lcm

import numpy as np
import torch

from kvferry.backends.memory import PoolMemory
from kvferry.errors import MappingError
from kvferry.specs.pool import PoolShape
from kvferry_kernels.blocks import Blocks, Ids, checked_ids
from kvferry_kernels.devices.base import Device
from kvferry_kernels.pinning import Pinning

# One registration holds a driver lock throughout, and fails outright at 512 GiB.
_PIECE_BYTES = 1 << 30


class HostPool:
    def __init__(
        self,
        shape: PoolShape,
        rank: int = 0,
        blocks_per_chunk: int = 1,
        piece_bytes: int = _PIECE_BYTES,
        path: str | None = None,
    ) -> None:
        """`path` is another rank's `backing.path`, to share its memory."""
        self.shape, self.rank, self.blocks_per_chunk = shape, rank, blocks_per_chunk
        row_bytes = shape.row_bytes[rank]
        self.backing = PoolMemory(shape.num_rows * row_bytes, path)
        self.memory = torch.frombuffer(self.backing.bytes, dtype=torch.uint8)
        self.address = self.memory.data_ptr()
        # Pieces end on a row, so that no slot spans two, and on a page, so that none overlap.
        step = lcm(row_bytes, mmap.PAGESIZE)
        self.piece_bytes = max(1, piece_bytes // step) * step

    def pin(self, device: Device, pause: float | None = None) -> Pinning:
        return Pinning(device, self.address, len(self.memory), self.piece_bytes, pause)

    def grain(self, group: int, block_bytes: int) -> int:
        """The largest step at which all of a group's blocks start."""
        rank = self.rank
        return gcd(self.shape.row_bytes[rank], self.shape.slot_bytes[rank][group], block_bytes)

    def as_blocks(self, group: int, cache: Blocks) -> Blocks:
        """The pool as one side of a copy. A block's id is its offset over the grain."""
        return cache.packed_in(self.memory, self.grain(group, cache.block_bytes))

    def checked_slots(self, group: int, slots: Ids) -> Ids:
        shape = self.shape
        slots = checked_ids(slots, shape.num_rows * shape.ids_per_row, "Slot")
        per_row = shape.slots_per_row[group]
        if per_row < shape.ids_per_row and (slots % shape.ids_per_row >= per_row).any():
            raise MappingError(f"A slot id is not one of group {group}'s.")
        return slots

    def rows(self, slots: Ids) -> Ids:
        return slots if self.shape.ids_per_row == 1 else slots // self.shape.ids_per_row

    def block_offsets(self, group: int, slots: Ids, block_bytes: int) -> Ids:
        """Where each block of each slot starts. A chunk is its blocks, one after another."""
        offsets = self.shape.offsets(self.rank, group, slots)
        if self.blocks_per_chunk == 1:
            return offsets
        return np.add.outer(offsets, np.arange(self.blocks_per_chunk) * block_bytes).ravel()
