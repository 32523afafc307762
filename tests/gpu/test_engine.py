"""vLLM as users run it: its own memory sizing, CUDA graphs, async scheduling and processes."""

import json
import subprocess

import pytest
import torch
from vllm import LLM
from vllm.config import KVTransferConfig

from kvferry_vllm.cpu_platform import LOCAL_ONLY_ENVIRONMENT
from tests.vllm_adapter.engines import generate, random_prompt
from tests.vllm_adapter.offloading import PROBE, bare_spec, connector, forget, same
from tests.vllm_adapter.server import KVFERRY

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def on_a_gpu(monkeypatch):
    assert torch.cuda.device_count(), "these tests need a GPU, and torch finds none"
    monkeypatch.delenv("KVFERRY_CPU_PLATFORM", raising=False)
    for name, value in LOCAL_ONLY_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("cache_dtype", "way_in"),
    [
        pytest.param("auto", connector("host.size=2GiB"), id="bf16"),
        pytest.param("fp8", connector("host.size=2GiB"), id="fp8"),
        # Loads within the step take the kernel that reads host memory.
        pytest.param(
            "auto", connector("host.size=2GiB", sync_load_budget_bytes=1 << 30), id="urgent"
        ),
        pytest.param("auto", bare_spec(cpu_bytes_to_use=2e9), id="bf16, bare spec"),
    ],
)
def test_a_restore_equals_a_hit_in_the_engines_own_cache(cache_dtype, way_in):
    llm = LLM(
        MODEL,
        dtype="bfloat16",
        kv_cache_dtype=cache_dtype,
        kv_transfer_config=KVTransferConfig(kv_role="kv_both", **way_in),
        worker_extension_cls=PROBE,
    )
    try:
        assert "staged" in llm.collective_rpc("copy_strategies")[0], "it fell back to plain torch"
        # One of vLLM's 64-token blocks, and a load of several staging buffers.
        for length in (65, 4001):
            prompt = random_prompt(length, seed=length)
            generate(llm, prompt)
            # In 16-bit arithmetic a cold run differs from any hit, so a hit is the yardstick.
            hit = generate(llm, prompt)
            forget(llm)
            restored = generate(llm, prompt)
            assert restored.num_cached_tokens == hit.num_cached_tokens > 0
            assert same(restored, hit)
        forget(llm)
        llm.collective_rpc("zero_host_pool")
        assert not same(generate(llm, prompt), hit)
    finally:
        llm.llm_engine.engine_core.shutdown()


def test_the_demo_picks_the_gpu():
    document = json.loads(subprocess.check_output([KVFERRY, "demo", "output=json"]))
    assert (document["device"], document["outputs_agree"]) == ("gpu", True)
    assert "staged" in document["copy_path"]
