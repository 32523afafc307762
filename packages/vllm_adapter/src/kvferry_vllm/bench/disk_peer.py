"""The I/O of vLLM's own file tier, as a method of `kvferry bench suite=tiers`."""

from collections.abc import Sequence
from pathlib import Path

from vllm.v1.kv_offload.tiering.fs import io

from kvferry.bench.methods import InFolder


class VllmFiles(InFolder):
    """As in its tier, it goes past the page cache where the file system allows."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._direct = io.probe_o_direct(str(folder))

    def write(self, numbers: Sequence[int], memory: memoryview, size: int) -> None:
        offsets = [number * size for number in numbers]
        io.batch_store_block(self._paths(numbers), memory, offsets, size, self._direct)

    def read(self, numbers: Sequence[int], memory: memoryview, size: int) -> None:
        offsets = [number * size for number in numbers]
        io.batch_load_block(self._paths(numbers), memory, offsets, size, self._direct)

    def _paths(self, numbers: Sequence[int]) -> list[str]:
        return [f"{self.folder}/{number}.bin" for number in numbers]
