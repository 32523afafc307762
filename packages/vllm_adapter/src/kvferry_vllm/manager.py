"""vLLM's manager interface, on core's manager."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, cast

import numpy as np

from kvferry import CPUOffloadingSpec, KVFerryError, LookupResult, OffloadingManager, Request
from kvferry.specs.offloading import BlockBytes
from kvferry_vllm import vllm_api as vllm
from kvferry_vllm.chains import Chain, Group

_RESULTS = {
    LookupResult.MISS: vllm.LookupResult.MISS,
    LookupResult.HIT: vllm.LookupResult.HIT,
    LookupResult.PENDING: vllm.LookupResult.HIT_PENDING,
}


class SlotSpec(vllm.LoadStoreSpec):
    """What the scheduler sends to workers: a job's slots, in the order of its keys."""

    def __init__(self, slots: list[int]) -> None:
        self.slots = np.array(slots, dtype=np.int64)


class ManagerBridge(vllm.OffloadingManager):
    def __init__(
        self, groups: Mapping[int, Group], make_spec: Callable[[BlockBytes], CPUOffloadingSpec]
    ) -> None:
        """`groups` is by vLLM's group id."""
        self._groups, self._make_spec = groups, make_spec
        self._core: OffloadingManager | None = None

    @property
    def core(self) -> OffloadingManager:
        if self._core is None:
            raise KVFerryError("kvferry's workers never reported their pool to the scheduler.")
        return self._core

    def open(self, block_bytes: BlockBytes) -> None:
        """Size the pool. vLLM asks for its manager before workers have said what they hold."""
        # They say it again when the engine wakes from sleep, with the same pool.
        if self._core is None:
            self._core = self._make_spec(block_bytes).get_manager()

    def on_new_request(self, req_context: vllm.ReqContext) -> vllm.RequestOffloadingContext:
        return vllm.RequestOffloadingContext()

    def lookup(self, key: vllm.OffloadKey, req_context: vllm.ReqContext) -> vllm.LookupResult:
        if not req_context.load_tier_filter.allows(vllm.Medium.CPU, vllm.Locality.LOCAL):
            return vllm.LookupResult.MISS
        return _RESULTS[self.core.lookup(key, self._request(req_context))]

    def get_load_source(
        self, key: vllm.OffloadKey, req_context: vllm.ReqContext
    ) -> vllm.CacheHitSource:
        return vllm.CacheHitSource.HOST

    def prepare_load(
        self, keys: Collection[vllm.OffloadKey], req_context: vllm.ReqContext
    ) -> SlotSpec:
        return SlotSpec(self.core.prepare_load(keys, self._request(req_context)))

    def complete_load(
        self, keys: Collection[vllm.OffloadKey], req_context: vllm.ReqContext
    ) -> None:
        self.core.complete_load(keys, self._request(req_context))

    def prepare_store(
        self,
        keys: Collection[vllm.OffloadKey],
        req_context: vllm.ReqContext,
        *,
        trigger: Any = None,
    ) -> vllm.PrepareStoreOutput | None:
        plan = self.core.prepare_store(keys, self._request(req_context), partial=True)
        if plan is None:
            return None
        return vllm.PrepareStoreOutput(
            keys_to_store=cast(list[vllm.OffloadKey], plan.keys),
            store_spec=SlotSpec(plan.slots),
            evicted_keys=cast(list[vllm.OffloadKey], plan.evicted_keys),
        )

    def complete_store(
        self,
        keys: Collection[vllm.OffloadKey],
        req_context: vllm.ReqContext,
        success: bool = True,
        *,
        trigger: Any = None,
    ) -> None:
        self.core.complete_store(keys, self._request(req_context), success)

    def on_request_finished(self, req_context: vllm.ReqContext) -> None:
        # Its blocks stay in the engine's own cache from now on, and the next turn follows soon.
        self.core.touch(self._request(req_context))

    def take_events(self) -> Iterable[vllm.OffloadingEvent]:
        return [
            vllm.OffloadingEvent(
                keys=cast(list[vllm.OffloadKey], event.keys),
                medium=vllm.Medium.CPU,
                removed=event.removed,
                removal_expected=not event.removed,
            )
            for event in self.core.take_events()
        ]

    def reset_cache(self) -> None:
        self.core.reset()

    def _request(self, context: vllm.ReqContext) -> Request:
        chain = context.get_state(Chain)
        if chain is None:
            # vLLM has no keys yet when it announces a request, so its first call is the access.
            chain = Chain(context, self._groups)
            context.set_state(chain)
            chain.catch_up()
            self.core.touch(chain.request)
        else:
            chain.catch_up()
        return chain.request
