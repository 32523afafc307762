"""Stores and loads on real devices, by every strategy."""

import logging
import mmap
import random

import pytest
import torch

from kvferry import KVFerryError
from kvferry.config.schema import STRATEGIES, TransferSettings
from kvferry.specs.layouts import LAYOUTS
from kvferry.specs.pool import PoolShape
from kvferry_kernels.blocks import Blocks
from kvferry_kernels.pool import HostPool
from kvferry_kernels.reference import read_blocks, write_blocks
from kvferry_kernels.transfers.base import Move
from kvferry_kernels.transfers.startup import open_transfers
from tests.kernels.caches import memory_of, noise, pool_for, random_cache


@pytest.fixture
def opened(device):
    def open_for(caches, pool, strategy="auto", staging="8KiB", **options):
        settings = TransferSettings(strategy, staging, pin_in_background=False)
        options = {"may_fall_back": False, **options}
        transfers.append(open_transfers(caches, pool, settings, device=device, **options))
        return transfers[-1]

    transfers = []
    yield open_for
    for each in transfers:
        each.close()


def run(transfers, *moves, **options):
    transfers.submit(7, moves, **options)
    transfers.wait([7])
    (result,) = transfers.poll()
    assert (result.job_id, result.error) == (7, None)
    return result


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("seed", range(6))
def test_a_round_trip_changes_only_the_named_blocks(device, opened, strategy, seed):
    rng = random.Random(seed)
    layout = LAYOUTS["dense"].with_order(["LBHNC", "BLHNC", "LBNHC"][seed % 3])
    cache, per_chunk = random_cache(layout, device=device.torch_device), rng.choice([1, 3])
    # Small pieces and staging, so that runs are cut at both, and a block may not fit a buffer.
    pool = pool_for(cache, 12, per_chunk, piece_bytes=mmap.PAGESIZE)
    transfers = opened([cache], pool, strategy, rng.choice(["2KiB", "8KiB"]))
    skip, count = rng.randrange(per_chunk), rng.randint(5, 9)
    slots = rng.choice([list(range(1, 12)), rng.sample(range(12), 12)])
    slots = slots[: -(-(skip + count) // per_chunk)]
    sources, destinations = list(range(2, 2 + count)), rng.sample(range(12), count)
    data = read_blocks(cache, sources, "cpu")

    result = run(transfers, Move(0, sources, slots, skip), store=True)
    expected = torch.zeros(12 * per_chunk, cache.block_bytes, dtype=torch.uint8)
    places = [slot * per_chunk + block for slot in slots for block in range(per_chunk)]
    expected[places[skip : skip + count]] = data
    assert torch.equal(pool.memory, expected.flatten())
    assert (result.size, result.seconds > 0) == (data.numel(), True)

    twin = random_cache(layout)
    write_blocks(twin, destinations, data)
    run(transfers, Move(0, destinations, slots, skip), store=False, urgent=seed % 2 == 0)
    assert torch.equal(memory_of(cache).cpu(), memory_of(twin))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_groups_of_unequal_size_use_their_own_ranks_bytes(device, opened, strategy):
    whole = random_cache(layers=5, device=device.torch_device)
    caches = [Blocks(whole.layers[:3], 12), Blocks((), 12), Blocks(whole.layers[3:], 12)]
    pool = HostPool(PoolShape(2, (2, 1, 3), ((9, 9, 9), (3072, 0, 2048))), rank=1)
    transfers = opened(caches, pool, strategy)
    run(
        transfers,
        Move(0, [5, 1], [1, 0]),
        Move(1, [4], [0]),
        Move(2, [2, 3, 9], [3, 4, 5]),
        store=True,
    )
    rows = [read_blocks(caches[0], [1, 5], "cpu"), read_blocks(caches[2], [2, 3, 9], "cpu")]
    assert torch.equal(pool.memory, torch.cat([row.flatten() for row in rows]))
    with pytest.raises(KVFerryError, match="not one of group 0's"):
        transfers.submit(0, [Move(0, [1], [2])], store=True)


def test_a_slot_stored_by_one_backend_loads_into_another(device, opened):
    first, second = (
        random_cache(LAYOUTS[name], device=device.torch_device, seed=seed)
        for seed, name in enumerate(("rocm", "split_kv"))
    )
    pool = pool_for(first)
    writer = opened([first], pool)
    run(writer, Move(0, [3], [0]), store=True)
    writer.close()
    run(opened([second], pool), Move(0, [8], [0]), store=False)
    assert torch.equal(read_blocks(second, [8], "cpu"), read_blocks(first, [3], "cpu"))


@pytest.mark.parametrize("strategy", ["auto", "torch"])
@pytest.mark.parametrize("store", [True, False])
@pytest.mark.parametrize(
    ("move", "message"),
    [
        (Move(0, [1, 12], [0, 1]), "Block id 12 is out of range. Ids run from 0 to 11"),
        (Move(0, [-1], [0]), "Block id -1"),
        (Move(0, [1], [12]), "Slot id 12"),
        (Move(0, [1.5], [0]), "must be integers"),
        (Move(0, [1, 2], [0]), "2 blocks .* do not match 1 slots"),
        (Move(1, [1], [0]), "no cache group 1"),
    ],
)
def test_bad_ids_are_refused_before_anything_is_written(
    device, opened, strategy, store, move, message
):
    cache = random_cache(device=device.torch_device)
    transfers = opened([cache], pool_for(cache), strategy)
    with pytest.raises(KVFerryError, match=message):
        transfers.submit(0, [Move(0, [5], [5]), move], store=store)
    transfers.close()
    assert transfers.poll() == []
    assert not transfers.pool.memory.any()
    assert torch.equal(memory_of(cache).cpu(), memory_of(random_cache()))


def test_the_pool_is_exactly_as_large_as_its_slots():
    assert pool_for(random_cache(), slots=11).memory.untyped_storage().nbytes() == 11 * 3072


def test_the_self_test_leaves_cache_and_pool_as_they_were(device, opened):
    cache = random_cache(device=device.torch_device)
    pool = pool_for(cache)
    pool.memory.copy_(noise(pool.memory.shape, 1))
    opened([cache], pool)
    assert torch.equal(memory_of(cache).cpu(), memory_of(random_cache()))
    assert torch.equal(pool.memory, noise(pool.memory.shape, 1))


class Idle:
    def run(self, *arguments):
        pass


class Crashing:
    def run(self, *arguments):
        raise RuntimeError("no such architecture")


def refuse_to_pin(address, size):
    raise RuntimeError("out of lockable memory")


@pytest.mark.parametrize(
    ("method", "broken", "cause"),
    [
        ("copier", lambda *_: Idle(), "wrote wrong bytes"),
        ("copier", lambda *_: Crashing(), "no such architecture"),
        ("pin", refuse_to_pin, "out of lockable memory"),
    ],
)
def test_a_broken_path_falls_back_with_a_warning(
    device, opened, monkeypatch, caplog, method, broken, cause
):
    monkeypatch.setattr(device, method, broken)
    cache = random_cache(device=device.torch_device)
    with pytest.raises(KVFerryError, match=cause):
        opened([cache], pool_for(cache))
    logger = logging.getLogger("kvferry_kernels")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    transfers = opened([cache], pool_for(cache), may_fall_back=True)
    assert transfers.strategies == ("torch",)
    assert cause in caplog.records[0].getMessage()
    assert torch.equal(memory_of(cache).cpu(), memory_of(random_cache()))
