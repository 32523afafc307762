"""`KVFerrySpec`: builds the scheduler's manager and each worker's transfers."""

import logging
from collections.abc import Sequence
from functools import partial

from kvferry import CPUOffloadingSpec, OffloadingConfig
from kvferry.config.sizes import format_size
from kvferry.errors import SettingError
from kvferry.specs.offloading import BlockBytes
from kvferry_kernels.blocks import Blocks
from kvferry_kernels.transfers.startup import open_transfers
from kvferry_vllm import vllm_api as vllm
from kvferry_vllm.caches import describe_opaque
from kvferry_vllm.chains import Group
from kvferry_vllm.interface import check_interface
from kvferry_vllm.logs import log_through_vllm
from kvferry_vllm.manager import ManagerBridge
from kvferry_vllm.ranks import Ranks
from kvferry_vllm.recorder import open_recorder
from kvferry_vllm.settings import read_settings
from kvferry_vllm.versions import check_version, is_tested
from kvferry_vllm.worker import WorkerBridge

logger = logging.getLogger(__name__)


class KVFerrySpec(vllm.OffloadingSpec):
    """Under vLLM's own `OffloadingConnector` this is the bare spec.

    It then sees opaque pages and one size of block, so slots are uniform and pipeline stages
    are refused. `KVFerryConnector` sizes it from what the workers really hold instead.
    """

    def __init__(self, config: vllm.OffloadingConfig) -> None:
        log_through_vllm()
        self.settings = read_settings(config.extra_config)
        check_version(self.settings.vllm)
        check_interface(KVFerrySpec, ManagerBridge, WorkerBridge)
        super().__init__(config)
        self.ranks = Ranks(config)
        self.replicated_layout = config.replicated_layout
        self.manager = ManagerBridge(
            {
                group.group_id: Group(
                    number,
                    group.tokens_per_block * self.blocks_per_chunk,
                    group.sliding_window_size_in_chunks,
                )
                for number, group in enumerate(config.groups)
            },
            self._size,
            partial(open_recorder, self.settings.record, config),
        )

    def get_manager(self) -> ManagerBridge:
        self.manager.open(self._uniform_block_bytes())
        return self.manager

    def get_worker(self, kv_caches: vllm.CanonicalKVCaches) -> WorkerBridge:
        return self.open_worker(describe_opaque(kv_caches), self._uniform_block_bytes())

    def open_worker(self, caches: Sequence[Blocks], block_bytes: BlockBytes) -> WorkerBridge:
        shape, parallel = self._size(block_bytes).shape, self.config.parallel
        pool = self.ranks.open_pool(shape, self.blocks_per_chunk)
        transfers = open_transfers(caches, pool, self.settings.transfer, may_fall_back=is_tested())
        if parallel.rank == 0:
            logger.info(
                "kvferry: %s of host memory holds %s tokens; policy %s; copy path %s on %s.",
                format_size(shape.total_bytes),
                f"{shape.tokens_held(n * self.blocks_per_chunk for n in self.tokens_per_block):,}",
                self.settings.policy.name,
                " and ".join(transfers.strategies),
                next(cache.device for cache in caches if cache.layers),
            )
        return WorkerBridge(transfers)

    def _size(self, block_bytes: BlockBytes) -> CPUOffloadingSpec:
        return CPUOffloadingSpec(
            OffloadingConfig(
                block_bytes=self.ranks.parts(block_bytes),
                host_bytes=self.settings.host.bytes,
                blocks_per_chunk=self.blocks_per_chunk,
                policy=self.settings.policy.name,
                enable_events=self.config.enable_kv_cache_events,
            )
        )

    def _uniform_block_bytes(self) -> BlockBytes:
        config = self.config
        if config.parallel.pp_size > 1:
            raise SettingError(
                "The bare KVFerrySpec cannot size the pool of a pipeline-parallel engine. "
                'Use "kv_connector": "KVFerryConnector".'
            )
        one_rank = [config.worker_kv_bytes_per_block] * len(config.groups)
        return [one_rank] * config.parallel.world_size
