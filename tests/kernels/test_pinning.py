"""A large pool is pinned while jobs run."""

import mmap
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvferry.config.schema import TransferSettings
from kvferry_kernels.devices import numa
from kvferry_kernels.devices.simulated import SimulatedDevice
from kvferry_kernels.reference import read_blocks
from kvferry_kernels.transfers.base import Move
from kvferry_kernels.transfers.startup import open_transfers
from tests.kernels.caches import pool_for, random_cache

# Four slots make a piece, so there are three between the first and the last.
SLOTS, SLOT_BYTES = 20, 3072


class SlowToPin(SimulatedDevice):
    def __init__(self, error=None):
        super().__init__()
        self.may_go_on, self.error = threading.Event(), error

    def pin(self, address, size):
        if len(self.pinned) == 2:
            assert self.may_go_on.wait(20)
            if self.error:
                raise self.error
        return super().pin(address, size)


def opened(device, **settings):
    cache = random_cache()
    pool = pool_for(cache, SLOTS, piece_bytes=mmap.PAGESIZE)
    settings = TransferSettings("staged", pin_pause=0, **settings)
    return open_transfers([cache], pool, settings, device=device, may_fall_back=False)


def store(transfers, block, slot):
    """Returns whether it took the tuned path."""
    device, launches = transfers._device, transfers._device.launches
    transfers.submit(0, [Move(0, [block], [slot])], store=True)
    transfers.wait([0])
    assert [result.error for result in transfers.poll()] == [None]
    stored = transfers.pool.memory[slot * SLOT_BYTES :][:SLOT_BYTES]
    assert torch.equal(stored, read_blocks(transfers.caches[0], [block], "cpu")[0])
    return device.launches > launches


def test_jobs_run_while_pinning_takes_its_time_and_speed_up_after_it():
    transfers = opened(device := SlowToPin())
    assert [store(transfers, 1, slot) for slot in (0, 9, 19)] == [True, False, True]
    device.may_go_on.set()
    transfers._pinning._thread.join()
    assert store(transfers, 2, 9)
    transfers.close()
    assert not device.pinned


def test_on_a_real_device_every_slot_works_during_and_after_pinning(device):
    cache = random_cache(device=device.torch_device)
    pool = pool_for(cache, SLOTS, piece_bytes=mmap.PAGESIZE)
    transfers = open_transfers(
        [cache], pool, TransferSettings(), device=device, may_fall_back=False
    )
    for block in (1, 2):
        for slot in range(SLOTS):
            transfers.submit(slot, [Move(0, [block], [slot])], store=True)
        transfers.wait_for_all()
        assert (pool.memory.view(SLOTS, -1) == read_blocks(cache, [block], "cpu")).all()
        transfers._pinning._thread.join()
    assert transfers._pinning.is_complete
    transfers.close()


def test_a_piece_that_fails_to_pin_is_a_warning_and_jobs_go_on(caplog):
    transfers = opened(device := SlowToPin(RuntimeError("out of lockable memory")))
    device.may_go_on.set()
    transfers._pinning._thread.join()
    assert "could pin only 24 KiB of its pool (out of lockable memory)" in caplog.text
    assert [store(transfers, 1, slot) for slot in (0, 9)] == [True, False]
    transfers.close()
    assert not device.pinned


def test_without_background_pinning_a_failed_piece_leaves_nothing_pinned():
    (device := SlowToPin(RuntimeError("out of lockable memory"))).may_go_on.set()
    with pytest.raises(Exception, match="out of lockable memory"):
        opened(device, pin_in_background=False)
    assert not device.pinned


def test_the_pinning_thread_alone_moves_beside_the_gpu(tmp_path):
    def cpus_after_a_move(address):
        numa.move_thread_beside(address, tmp_path)
        return os.sched_getaffinity(0)

    allowed, gpu = os.sched_getaffinity(0), tmp_path / "sys/bus/pci/devices/0000:3b:00.0"
    gpu.mkdir(parents=True)
    (gpu / "local_cpulist").write_text(f"{max(allowed)}-{max(allowed) + 7},9000\n")
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(cpus_after_a_move, "0000:00:00.0").result() == allowed
        assert thread.submit(cpus_after_a_move, gpu.name).result() == {max(allowed)}
    assert os.sched_getaffinity(0) == allowed
