"""Read kvferry's settings from vLLM's `kv_connector_extra_config`. No key is ignored."""

from collections.abc import Callable, Mapping
from typing import Any

from kvferry.config.compose import compose
from kvferry.config.overrides import override
from kvferry.config.schema import OffloadSettings
from kvferry.config.sizes import parse_size
from kvferry.errors import SettingError, suggest

_READ_BY_VLLM = (
    "spec_name",
    "spec_module_path",
    "block_size",
    "blocks_per_chunk",
    "offload_prompt_only",
    "access_mode",
    "self_describing_kv_events",
    "sync_load_budget_bytes",
)

# Keys of vLLM's own offloader that are another name for a kvferry setting.
_ALIASES: dict[str, tuple[str, Callable[[Any], object]]] = {
    "cpu_bytes_to_use": ("host.size", lambda value: parse_size(value, "cpu_bytes_to_use")),
    "eviction_policy": ("policy", str),
}

_HOST_ONLY = "kvferry has only a host tier"
_REFUSED = {
    "num_cpu_blocks": "give the budget in bytes, as host.size=64GiB",
    "canonical_layout": "kvferry chooses the order of its own slots",
    "cache_policy_module_path": "choose one of kvferry's policies, as policy=arc",
    **dict.fromkeys(
        ("store_threshold", "max_tracker_size"), "policy=learned decides what is worth storing"
    ),
    **dict.fromkeys(("async_init", "async_init_pin_pace"), "kvferry pins its pool at start"),
    **dict.fromkeys(("secondary_tiers", "tier_poll_interval_s", "backpressure"), _HOST_ONLY),
    **dict.fromkeys(("root_dir", "fs_index_size", "gds_max_io_threads"), _HOST_ONLY),
    **dict.fromkeys(("fs_backend", "fs_backend_module_path"), _HOST_ONLY),
}


def read_settings(extra_config: Mapping[str, Any]) -> OffloadSettings:
    for key in extra_config:
        _check_key(key)
    overrides = extra_config.get("kvferry", [])
    if not isinstance(overrides, list | tuple) or not all(isinstance(o, str) for o in overrides):
        raise SettingError('"kvferry" must be a list of overrides, such as ["host.size=64GiB"].')
    aliased = {
        key: override(setting, parse(extra_config[key]))
        for key, (setting, parse) in _ALIASES.items()
        if key in extra_config
    }
    settings = compose("connector", OffloadSettings, [*aliased.values(), *overrides])
    if settings.host.size is None:
        raise SettingError(
            'kvferry needs a memory budget. Add "kvferry": ["host.size=64GiB"] or '
            '"cpu_bytes_to_use" to kv_connector_extra_config.'
        )
    in_force = {"host.size": settings.host.bytes, "policy": settings.policy.name}
    for key in aliased:
        setting, parse = _ALIASES[key]
        if parse(extra_config[key]) != in_force[setting]:
            raise SettingError(
                f"{key}={extra_config[key]} conflicts with kvferry's {setting}. Keep one of them."
            )
    return settings


def _check_key(key: str) -> None:
    if key in _REFUSED:
        raise SettingError(f"Remove {key} from kv_connector_extra_config: {_REFUSED[key]}.")
    known = ("kvferry", *_READ_BY_VLLM, *_ALIASES)
    if key not in known:
        raise SettingError(f"Unknown key {key} in kv_connector_extra_config. {suggest(key, known)}")
