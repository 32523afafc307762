import ctypes

import torch

from kvferry_kernels.bench import measure
from kvferry_kernels.bench.workloads import Shape, Workload
from kvferry_vllm.bench.transfer_peer import VllmMethod


def test_the_benchmark_drives_vllms_worker_to_a_right_round_trip():
    def copy(sources, destinations, sizes, **options):
        for arguments in zip(destinations.tolist(), sources.tolist(), sizes.tolist(), strict=True):
            ctypes.memmove(*arguments)

    workload = Workload.allocate(Shape("test", 3, 64, 5, True), torch.device("cpu"))
    method = VllmMethod(workload, stubbed=True)
    try:
        assert not measure.round_trips({"vllm": method}, 1)["vllm"].exact
        method._worker._store_handler._swap_blocks_batch = copy
        method._worker._load_handler._swap_blocks_batch = copy
        assert measure.round_trips({"vllm": method}, 1)["vllm"].exact
    finally:
        method.close()
