"""`KVFerryConnector`: vLLM's offloading connector, with typed caches and id-only transfers."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any, cast

from kvferry.config.overrides import SPEC_KEYS
from kvferry.errors import SettingError
from kvferry.specs.offloading import BlockBytes
from kvferry_vllm import vllm_api as vllm
from kvferry_vllm.connector_worker import ConnectorWorker
from kvferry_vllm.interface import check_interface
from kvferry_vllm.manager import ManagerBridge
from kvferry_vllm.spec import KVFerrySpec


@dataclass
class PoolReport(vllm.KVConnectorHandshakeMetadata):
    """From workers to the scheduler, whose own config describes only the first pipeline stage."""

    block_bytes: BlockBytes


class ConnectorSpec(KVFerrySpec):
    """The spec as the connector uses it: the manager waits for the workers' report."""

    def get_manager(self) -> ManagerBridge:
        return self.manager


class KVFerryConnector(vllm.OffloadingConnector):
    def __init__(
        self,
        vllm_config: vllm.VllmConfig,
        role: vllm.KVConnectorRole,
        kv_cache_config: vllm.KVCacheConfig,
    ) -> None:
        super().__init__(_with_connector_spec(vllm_config), role, kv_cache_config)
        check_interface(KVFerryConnector, ConnectorWorker)
        if self.connector_worker is not None:
            spec = self.connector_worker.spec
            self.connector_worker = ConnectorWorker(spec, vllm_config, kv_cache_config)

    def get_handshake_metadata(self) -> PoolReport:
        return PoolReport(cast(ConnectorWorker, self.connector_worker).block_bytes)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[tuple[int, int], Any]) -> None:
        assert self.connector_scheduler is not None
        # Every worker has gathered all ranks' sizes, so any one report will do.
        report: PoolReport = next(iter(metadata.values()))
        cast(ManagerBridge, self.connector_scheduler.manager).open(report.block_bytes)

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: vllm.VllmConfig,
        metric_types: Any,
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> Any:
        return super().build_prom_metrics(
            _with_connector_spec(vllm_config), metric_types, labelnames, per_engine_labelvalues
        )


def _with_connector_spec(vllm_config: vllm.VllmConfig) -> vllm.VllmConfig:
    """A copy that names our spec. With none named, vLLM would quietly use its own."""
    config = copy(vllm_config)
    transfer = config.kv_transfer_config = copy(vllm_config.kv_transfer_config)
    assert transfer is not None
    extra = transfer.kv_connector_extra_config
    for key, value in SPEC_KEYS.items():
        if extra.get(key, value) != value:
            raise SettingError(f"KVFerryConnector cannot use {key}={extra[key]}. Remove that key.")
    transfer.kv_connector_extra_config = {
        **extra,
        "spec_name": ConnectorSpec.__name__,
        "spec_module_path": __name__,
    }
    return config
