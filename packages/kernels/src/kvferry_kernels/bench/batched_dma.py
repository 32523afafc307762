"""Per-page DMA through `cudaMemcpyBatchAsync`, as vLLM's offloader does it, without vLLM."""

from ctypes import Structure, byref, c_int, c_size_t, c_uint, c_void_p
from typing import Any

import numpy as np
import torch

from kvferry_kernels.bench.methods import PinnedMethod
from kvferry_kernels.bench.workloads import Workload
from kvferry_kernels.devices.cudart import loaded_library

# Drivers have crashed on batches of about 50,000.
_BATCH = 16384
SOURCE_ACCESS_IN_STREAM_ORDER = 1


class Attributes(Structure):
    """`cudaMemcpyAttributes`"""

    _fields_ = (
        ("order", c_int),
        ("source", c_int * 2),
        ("destination", c_int * 2),
        ("flags", c_uint),
    )


class BatchedDma(PinnedMethod):
    def __init__(self, workload: Workload) -> None:
        self._library, _ = loaded_library()
        self._copy_batch = self._library.cudaMemcpyBatchAsync
        # The call refuses the default stream.
        self._stream = torch.cuda.Stream()
        super().__init__(workload)

    def submit(self, store: bool) -> None:
        pages, host, layers = self.workload.pages, self.host, np.arange(self.workload.shape.layers)
        block_ids = self.sources if store else self.destinations
        on_device = np.add.outer(block_ids * pages.stride(1), layers * pages.stride(0))
        on_host = np.add.outer(self.workload.slots * host.stride(0), layers * host.stride(1))
        sides = [on_host.ravel() + host.data_ptr(), on_device.ravel() + pages.data_ptr()]
        columns = [*(sides if store else sides[::-1]), np.full(on_host.size, pages.shape[2])]
        # CUDA 13 dropped an argument that reported which copy failed.
        failed: list[Any] = [] if str(torch.version.cuda) >= "13" else [byref(c_size_t())]
        for first in range(0, on_host.size, _BATCH):
            status = self._copy_batch(
                *(c_void_p(column[first:].ctypes.data) for column in columns),
                c_size_t(min(_BATCH, on_host.size - first)),
                byref(Attributes(SOURCE_ACCESS_IN_STREAM_ORDER)),
                byref(c_size_t(0)),
                c_size_t(1),
                *failed,
                c_void_p(self._stream.cuda_stream),
            )
            if status:
                self._library.cudaGetLastError()
                raise RuntimeError(f"cudaMemcpyBatchAsync failed with status {status}")
