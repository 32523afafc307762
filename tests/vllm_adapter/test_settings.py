import pytest

from kvferry import KVFerryError
from kvferry_vllm.settings import read_settings

BUDGET = {"kvferry": ["host.size=1GiB"]}


@pytest.mark.parametrize(
    ("extra", "size", "policy"),
    [
        ({"kvferry": ["host.size=64GiB", "policy=arc"]}, 64 << 30, "arc"),
        ({"cpu_bytes_to_use": 6.4e10, "eviction_policy": "lru"}, 64 * 10**9, "lru"),
        ({"cpu_bytes_to_use": "6.4e10", "eviction_policy": "arc"}, 64 * 10**9, "arc"),
        ({"cpu_bytes_to_use": 1 << 30, "eviction_policy": "arc", **BUDGET}, 1 << 30, "arc"),
    ],
)
def test_vllms_keys_and_overrides_mean_the_same(extra, size, policy):
    settings = read_settings(extra)
    assert (settings.host.bytes, settings.policy.name) == (size, policy)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({}, "needs a memory budget"),
        ({"cpu_bytes_to_use": -1}, "cpu_bytes_to_use=-1 must be above zero"),
        ({"cpu_bytes": 1}, "Did you mean cpu_bytes_to_use"),
        ({"num_cpu_blocks": 100}, "give the budget in bytes"),
        ({"kvferry": "host.size=1GiB"}, "must be a list"),
        ({"kvferry": ["host.sise=1GiB"]}, "Did you mean host.size"),
        ({"cpu_bytes_to_use": 5, **BUDGET}, "conflicts with kvferry's host.size"),
        ({"eviction_policy": "fifo", **BUDGET}, "Unknown policy fifo"),
    ],
)
def test_a_mistake_is_refused_with_the_fix(extra, message):
    with pytest.raises(KVFerryError, match=message):
        read_settings(extra)
