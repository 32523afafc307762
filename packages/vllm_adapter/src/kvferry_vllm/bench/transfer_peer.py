"""vLLM's own offloading worker, as a method of the transfer benchmark."""

from contextlib import ExitStack, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from vllm.v1.kv_offload.base import (
    CanonicalKVCacheRef,
    CanonicalKVCaches,
    CanonicalKVCacheTensor,
    GPULoadStoreSpec,
)
from vllm.v1.kv_offload.cpu import gpu_worker
from vllm.v1.kv_offload.cpu.common import CPULoadStoreSpec
from vllm.v1.kv_offload.pointer_utils import resolve_device_pointers

from kvferry_kernels.bench.methods import Method
from kvferry_kernels.bench.workloads import Workload


class _Stub:
    """A stream, an event and a batch copy that do nothing."""

    def __init__(self, *arguments: object, **options: object) -> None: ...

    record = synchronize = wait_event = wait_stream = __init__

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: object) -> float:
        return 0.0


class VllmMethod(Method):
    """With `stubbed`, it does all its own work except the device calls."""

    def __init__(self, workload: Workload, stubbed: bool = False) -> None:
        super().__init__(workload)
        self._stubs = ExitStack()
        if stubbed:
            self._stub_device_calls()
        page = workload.shape.page_bytes
        self._caches = CanonicalKVCaches(
            [CanonicalKVCacheTensor(layer, page) for layer in workload.pages],
            [[CanonicalKVCacheRef(layer, page) for layer in range(workload.shape.layers)]],
        )
        # Stubbed, its host tensors are never touched, so they need not be filled either.
        with patch.object(torch, "zeros", torch.empty) if stubbed else nullcontext():
            self._worker = gpu_worker.CPUOffloadingWorker(self._caches, 1, workload.num_slots)
        self._slots = CPULoadStoreSpec(workload.slots.tolist())
        self._blocks = {
            store: GPULoadStoreSpec(ids.tolist(), [len(ids)], [0])
            for store, ids in ((True, self.sources), (False, self.destinations))
        }

    def submit(self, store: bool) -> None:
        pointers = resolve_device_pointers(self._blocks[store], self._caches)
        if store:
            self._worker.submit_store(0, pointers, self._slots)
        else:
            self._worker.submit_load(0, self._slots, pointers)

    def finish(self) -> None:
        self._worker.wait({0})
        if not all(result.success for result in self._worker.get_finished()):
            raise RuntimeError("vLLM reported a failed transfer")

    def close(self) -> None:
        self._worker.shutdown()
        self._stubs.close()

    def _stub_device_calls(self) -> None:
        platform = SimpleNamespace(
            Stream=_Stub, current_stream=_Stub, stream=nullcontext, is_xpu=lambda: False
        )
        stubs: dict[str, Any] = {
            "current_platform": platform,
            "PIN_MEMORY": False,
            "ops": SimpleNamespace(swap_blocks_batch=_Stub),
        }
        self._stubs.enter_context(patch.multiple(gpu_worker, **stubs))
        self._stubs.enter_context(patch.object(torch, "Event", _Stub))
