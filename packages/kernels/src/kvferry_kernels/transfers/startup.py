"""Open the fastest copy path that proves itself on this machine."""

import logging
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch

from kvferry.config.schema import TransferSettings
from kvferry.errors import KVFerryError, SettingError
from kvferry_kernels.blocks import Blocks
from kvferry_kernels.devices import open_device
from kvferry_kernels.devices.base import Device
from kvferry_kernels.pool import HostPool
from kvferry_kernels.reference import read_blocks, write_blocks
from kvferry_kernels.transfers.base import Move, Transfers
from kvferry_kernels.transfers.plain import PlainTransfers
from kvferry_kernels.transfers.streamed import StreamedTransfers

logger = logging.getLogger(__name__)


class SelfTestError(KVFerryError):
    """A copy path does not work on this machine."""


def open_transfers(
    caches: Sequence[Blocks],
    pool: HostPool,
    settings: TransferSettings,
    *,
    device: Device | None = None,
    may_fall_back: bool = True,
) -> Transfers:
    """The tuned path if it passes the self-test, else plain torch copies and a warning."""
    if settings.strategy != "torch":
        tuned = None
        try:
            device = device or open_device(next(cache.device for cache in caches if cache.layers))
            pause = settings.pin_pause if settings.pin_in_background else None
            tuned = StreamedTransfers(
                caches, pool, device, settings.strategy, settings.staging_bytes, pause
            )
            self_test(tuned)
            return tuned
        except Exception as error:
            if tuned is not None:
                with suppress(Exception):
                    tuned.close()
            if isinstance(error, SettingError) and settings.strategy != "auto":
                raise
            cause = (
                f"kvferry's fast copy path failed its self-test ({type(error).__name__}: {error})."
            )
            if not may_fall_back:
                raise SelfTestError(cause) from error
            logger.warning(
                "%s Using plain torch copies, which are slower and block the model.", cause
            )
    plain = PlainTransfers(caches, pool)
    self_test(plain)
    return plain


@torch.inference_mode()
def self_test(transfers: Transfers) -> None:
    """Round-trip a pattern by every route, and leave the cache and the pool as they were.

    This also compiles every kernel that will be launched, so that none compiles while serving.
    """
    # Ranks that share a pool would test in the same slots.
    with transfers.pool.backing.exclusive():
        for group, cache in enumerate(transfers.caches):
            if cache.layers:
                _test_group(transfers, group)


def _test_group(transfers: Transfers, group: int) -> None:
    cache, shape = transfers.caches[group], transfers.pool.shape
    # The first and last of each have the smallest and largest offsets.
    last_slot = (shape.num_rows - 1) * shape.ids_per_row + shape.slots_per_row[group] - 1
    count = 2 if last_slot and cache.num_blocks > 1 else 1
    trial = _Trial(transfers, group, [cache.num_blocks - 1, 0][:count], [last_slot, 0][:count])
    blocks, slots = read_blocks(cache, trial.block_ids, "cpu"), torch.stack(trial.places)
    generator = torch.Generator().manual_seed(0)
    try:
        # Twice each, because jobs take turns on a lane's two streams and staging buffers.
        for strategy in [name for name in transfers.strategies for _ in range(2)]:
            trial.run(strategy, generator)
    finally:
        write_blocks(cache, trial.block_ids, blocks)
        trial.fill_slots(slots)


class _Trial:
    def __init__(
        self, transfers: Transfers, group: int, block_ids: list[int], slots: list[int]
    ) -> None:
        self._transfers, self._cache, self.block_ids = transfers, transfers.caches[group], block_ids
        pool, size = transfers.pool, self._cache.block_bytes
        # The last block of one chunk and the first of the next.
        skip = pool.blocks_per_chunk - 1
        self._move = Move(group, block_ids, slots, skip)
        offsets = pool.block_offsets(group, np.array(slots), size)[skip : skip + len(block_ids)]
        self.places = [pool.memory[offset : offset + size] for offset in offsets.tolist()]

    def fill_slots(self, data: torch.Tensor) -> None:
        for place, block in zip(self.places, data, strict=True):
            place.copy_(block)

    def run(self, strategy: str, generator: torch.Generator) -> None:
        shape = (len(self.block_ids), self._cache.block_bytes)
        pattern = torch.randint(256, shape, dtype=torch.uint8, generator=generator, device="cpu")
        write_blocks(self._cache, self.block_ids, pattern)
        self._transfer(strategy, store=True)
        if not torch.equal(torch.stack(self.places), pattern):
            raise SelfTestError(f"a store by the {strategy} strategy wrote wrong bytes")
        write_blocks(self._cache, self.block_ids, ~pattern)
        self._transfer(strategy, store=False)
        if not torch.equal(read_blocks(self._cache, self.block_ids, "cpu"), pattern):
            raise SelfTestError(f"a load by the {strategy} strategy wrote wrong bytes")

    def _transfer(self, strategy: str, store: bool) -> None:
        self._transfers.submit(0, [self._move], store=store, strategy=strategy)
        self._transfers.wait([0])
        (result,) = self._transfers.poll()
        if result.error:
            raise result.error
