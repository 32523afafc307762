"""What kvferry does as vLLM builds its config, long before the model is loaded."""

import os
from collections.abc import Callable
from functools import wraps
from math import ceil
from typing import Any

from kvferry.errors import SettingError

_CONNECTOR = "KVFerryConnector"
_HOOK = "_post_init_kv_transfer_config"
_TEARDOWN_SECONDS = 10


def install(config_class: type) -> None:
    """`--kv-offloading-size` puts vLLM's own connector in ours' place, with no hook to object."""
    theirs: Callable[[Any], None] | None = getattr(config_class, _HOOK, None)
    if theirs is None or hasattr(theirs, "__wrapped__"):
        return

    @wraps(theirs)
    def ours(config: Any) -> None:
        transfer = config.kv_transfer_config
        named = transfer and transfer.kv_connector
        extra_configs = _our_extra_configs(transfer)
        if extra_configs and config.cache_config.kv_offloading_size is not None:
            _check_size_flag(named, config.cache_config.kv_offloading_backend)
        theirs(config)
        if extra_configs:
            transfer.kv_connector = named or "OffloadingConnector"
        for extra_config in extra_configs:
            _check(extra_config)

    setattr(config_class, _HOOK, ours)


def _our_extra_configs(transfer: Any) -> list[dict[str, Any]]:
    if transfer is None:
        return []
    extra = transfer.kv_connector_extra_config
    named = [(transfer.kv_connector, extra)]
    if transfer.kv_connector == "MultiConnector":
        children = extra.get("connectors") or ()
        named = [(c.get("kv_connector"), c.get("kv_connector_extra_config", {})) for c in children]
    for name, extra in named:
        if "kvferry" in extra and name != _CONNECTOR and extra.get("spec_name") != "KVFerrySpec":
            raise SettingError(
                f'{name or "vLLM"} would ignore the "kvferry" settings. '
                f'Set "kv_connector": "{_CONNECTOR}".'
            )
    return [e for name, e in named if name == _CONNECTOR or e.get("spec_name") == "KVFerrySpec"]


def _check_size_flag(connector: str | None, backend: str) -> None:
    if connector == "MultiConnector":
        raise SettingError(
            "--kv-offloading-size would replace the MultiConnector. Set host.size instead."
        )
    if backend != "native":
        raise SettingError(f"--kv-offloading-backend {backend} would replace kvferry. Remove it.")


def _check(extra_config: dict[str, Any]) -> None:
    from kvferry_vllm.settings import read_settings

    settings = read_settings(extra_config)
    if settings.tiers.storages:
        # Unless told otherwise, a server that is asked to stop kills its engine at once.
        seconds = ceil(settings.storage.write_deadline) + _TEARDOWN_SECONDS
        os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", str(seconds))
