"""The connector's worker side. vLLM's builds a pointer per layer and block; this passes ids."""

from dataclasses import replace
from itertools import accumulate, pairwise
from typing import cast

import torch

from kvferry.specs.offloading import BlockBytes
from kvferry_vllm import vllm_api as vllm
from kvferry_vllm.caches import describe_typed
from kvferry_vllm.spec import KVFerrySpec
from kvferry_vllm.translate import layer_specs
from kvferry_vllm.worker import WorkerBridge


class ConnectorWorker(vllm.OffloadingConnectorWorker):
    spec: KVFerrySpec
    worker: WorkerBridge
    block_bytes: BlockBytes

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        groups = self.kv_cache_config.kv_cache_groups
        caches = describe_typed(
            kv_caches,
            [layer_specs(groups[group.group_id]) for group in self.spec.config.groups],
            self.kv_cache_config.num_blocks,
            self.vllm_config.compilation_config.static_forward_context,
        )
        ranks = self.spec.ranks
        self.block_bytes = ranks.gather_block_bytes([cache.block_bytes for cache in caches])
        replicas = self.vllm_config.parallel_config.data_parallel_size_local
        ranks.replicas_on_node = max(ranks.replicas_on_node, replicas)
        self.worker = self.spec.open_worker(caches, self.block_bytes)

    def handle_preemptions(self, kv_connector_metadata: vllm.OffloadingConnectorMetadata) -> None:
        # These jobs' blocks are about to be reused, so even this step's stores cannot wait.
        urgent = kv_connector_metadata.jobs_to_flush or set()
        stores = kv_connector_metadata.store_jobs
        if due := {job_id: stores.pop(job_id) for job_id in urgent & stores.keys()}:
            self.prepare_store_kv(replace(kv_connector_metadata, store_jobs=due))
        self._submit_stores()
        if urgent:
            self.worker.wait(urgent)

    def start_kv_transfers(self, metadata: vllm.OffloadingConnectorMetadata) -> None:
        self._submit_stores()
        for job_id, job in metadata.load_jobs.items():
            # A load within the step has no request waiting to hear of it.
            self._load_jobs[job_id] = None if job.sync else job.req_id
            self._submit(job_id, job.dst_spec, job.src_spec, store=False, urgent=job.sync)
        if needed_now := {job_id for job_id, job in metadata.load_jobs.items() if job.sync}:
            self.worker.wait(needed_now)

    def _submit_stores(self) -> None:
        for job_id, blocks, slots in self._unsubmitted_store_jobs:
            self._submit(job_id, blocks, slots, store=True, urgent=False)
        self._unsubmitted_store_jobs.clear()

    def _submit(
        self,
        job_id: int,
        device: vllm.LoadStoreSpec,
        slots: vllm.LoadStoreSpec,
        store: bool,
        urgent: bool,
    ) -> None:
        blocks = cast(vllm.GPULoadStoreSpec, device)
        bounds = pairwise(accumulate(blocks.group_sizes, initial=0))
        by_group = [blocks.block_ids[start:end] for start, end in bounds]
        self.worker.submit(
            job_id, by_group, blocks.block_indices, slots, store=store, urgent=urgent
        )
