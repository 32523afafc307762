import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kvferry import KVFerryError
from kvferry_kernels import CacheEngine, CacheEngineConfig

CONFIG = CacheEngineConfig(num_layers=3, num_kv_heads=2, head_size=16, model_dtype=torch.bfloat16)


def filled(device, config=CONFIG, **options):
    engine = CacheEngine(config, 8, 6, device=device.torch_device, **options)
    assert not any(tensor.any() for tensor in (*engine.device_cache, *engine.host_cache))
    generator = torch.Generator().manual_seed(0)
    for tensor in engine.device_cache:
        tensor.copy_(torch.randint(1, 100, tensor.shape, generator=generator))
    return engine


def snapshot(engine):
    return torch.stack(engine.device_cache).cpu(), torch.stack(engine.host_cache)


@pytest.mark.parametrize("strategy", ["auto", "torch"])
@pytest.mark.parametrize("non_blocking", [False, True])
def test_swaps_and_copies_move_all_layers(device, strategy, non_blocking):
    engine = filled(device, replace(CONFIG, order="LBNHC"), strategy=strategy)
    blocks, host = snapshot(engine)
    engine.swap_out(torch.tensor([[7, 0], [2, 5]]), non_blocking=non_blocking)
    engine.swap_in([(5, 1), (0, 2), (0, 3)], non_blocking=non_blocking)
    engine.copy([(1, 4), (1, 6)])
    host[:, [0, 5]] = blocks[:, [7, 2]]
    blocks[:, [1, 2, 3, 4, 6]] = blocks[:, [2, 7, 7, 2, 2]]
    assert all(map(torch.equal, snapshot(engine), (blocks, host)))


@pytest.mark.parametrize(
    ("changes", "shape", "dtype", "block_bytes"),
    [
        ({}, (8, 2, 16, 32), torch.bfloat16, 6144),
        ({"cache_dtype": "fp8"}, (8, 2, 16, 32), torch.uint8, 3072),
        ({"head_size_v": 8}, (8, 2, 16, 24), torch.bfloat16, 4608),
        ({"pipeline_parallel_size": 2}, (4, 2, 16, 32), torch.bfloat16, 6144),
        ({"backend": "ROCM_ATTN"}, (8, 2, 16, 32), torch.bfloat16, 6144),
        ({"backend": "CPU_ATTN"}, (8, 2, 16, 32), torch.bfloat16, 6144),
        ({"backend": "split_kv"}, (2, 8, 16, 2, 16), torch.bfloat16, 6144),
        ({"backend": "FLASHMLA", "num_kv_heads": 1}, (8, 1, 16, 16), torch.bfloat16, 1536),
    ],
)
def test_shapes_and_sizes(device, changes, shape, dtype, block_bytes):
    config = replace(CONFIG, **changes)
    engine = filled(device, config)
    assert [(t.shape, t.dtype) for t in engine.device_cache] == [(shape, dtype)] * 3
    assert CacheEngine.get_cache_block_size(config) == block_bytes
    assert sum(tensor[0].nbytes for tensor in engine.host_cache) == block_bytes
    assert len(engine.host_cache[0]) == 6 // config.pipeline_parallel_size


@pytest.mark.parametrize("method", ["swap_in", "swap_out", "copy"])
@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ([], None),
        (torch.empty(0, 2), None),
        ([(0, 1), (8, 2)], "Source block id 8 is out of range"),
        ([(0, 1), (2, -1)], "Destination block id -1 is out of range"),
        ([(0, 1), (2, 1)], "Destination block 1 is named twice"),
        ([0, 1], r"shape \(2,\)"),
        ([(0, 1), (2,)], "rows differ"),
        ([(0.0, 1.0)], "must be integers"),
    ],
)
def test_an_empty_or_bad_mapping_writes_nothing(device, method, mapping, message):
    engine = filled(device)
    before = snapshot(engine)
    if message is None:
        getattr(engine, method)(mapping)
    else:
        with pytest.raises(KVFerryError, match=message):
            getattr(engine, method)(mapping)
    engine.synchronize()
    assert all(map(torch.equal, snapshot(engine), before))


def test_a_copy_onto_one_of_its_sources_is_refused(device):
    engine = filled(device)
    before = snapshot(engine)
    with pytest.raises(KVFerryError, match="Block 1 is both a source and a destination"):
        engine.copy([(0, 1), (1, 2)])
    assert all(map(torch.equal, snapshot(engine), before))


def test_closing_finishes_swaps_and_refuses_more(device):
    engine = filled(device)
    engine.swap_out([(3, 0)], non_blocking=True)
    engine.close()
    assert torch.equal(engine.host_cache[2][0], engine.device_cache[2][3].cpu())
    with pytest.raises(ValueError, match="closed"):
        engine.swap_in([(0, 0)])


def test_the_documented_example_runs():
    page = (Path(__file__).parents[2] / "docs/cache-engine.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert "assert " in example
    exec(example, {})
