"""The fallback: blocking torch copies, with no kernel, side stream or pinning to go wrong."""

import time
from collections.abc import Iterable, Sequence

import torch

from kvferry_kernels.reference import read_blocks, write_blocks
from kvferry_kernels.transfers.base import Located, Move, Result, Transfers

_BATCH_BYTES = 32 << 20


class PlainTransfers(Transfers):
    @property
    def strategies(self) -> Sequence[str]:
        return ("torch",)

    @torch.inference_mode()
    def submit(
        self,
        job_id: int,
        moves: Iterable[Move],
        *,
        store: bool,
        urgent: bool = False,
        strategy: str | None = None,
    ) -> None:
        located, start, failure = self._locate(moves), time.perf_counter(), None
        try:
            for move in located:
                self._copy(move, store)
        except Exception as error:
            failure = error
        seconds = time.perf_counter() - start
        self._results.append(Result(job_id, self._size(located), seconds, failure))

    def wait(self, job_ids: Iterable[int]) -> None:
        """Jobs end within `submit`."""

    def close(self) -> None:
        """Nothing is held."""

    def _copy(self, move: Located, store: bool) -> None:
        cache, memory = self.caches[move.group], self.pool.memory
        batch = max(1, _BATCH_BYTES // cache.block_bytes)
        for first in range(0, len(move.block_ids), batch):
            block_ids = move.block_ids[first : first + batch].tolist()
            offsets = move.offsets[first : first + batch].tolist()
            places = [memory[offset : offset + cache.block_bytes] for offset in offsets]
            if store:
                data = read_blocks(cache, block_ids, cache.device)
                for place, block in zip(places, data, strict=True):
                    place.copy_(block)
            else:
                write_blocks(cache, block_ids, torch.stack(places).to(cache.device))
