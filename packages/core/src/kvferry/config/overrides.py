"""From settings back to overrides, and to the JSON that makes vLLM use them."""

import re
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

from kvferry.config.schema import OffloadSettings

SPEC_KEYS = {"spec_name": "KVFerrySpec", "spec_module_path": "kvferry_vllm"}

# Emitted even at their defaults, so that a saved JSON keeps its meaning if a default changes.
_ALWAYS_EMITTED = ("host.size", "policy")


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def engine_settings(settings: OffloadSettings) -> dict[str, Any]:
    """What an engine reads, by the names that users type."""
    nested = {
        field.name: asdict(getattr(settings, field.name)) for field in fields(OffloadSettings)
    }
    return {key.removesuffix(".name"): value for key, value in flatten(nested).items()}


def override(key: str, value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if not re.fullmatch(r"[\w./+-]+", text, re.ASCII):
        text = "'" + text.replace("'", r"\'") + "'"
    return f"{key}={text}"


def kv_transfer_config(settings: OffloadSettings) -> dict[str, Any]:
    """The value of vLLM's `--kv-transfer-config`. It needs none of the user's config files."""
    settings.host.bytes  # noqa: B018  Refuses a missing budget here, not in the engine.
    defaults = engine_settings(OffloadSettings())
    overrides = [
        override(key, value)
        for key, value in engine_settings(settings).items()
        if key in _ALWAYS_EMITTED or value != defaults[key]
    ]
    return {
        "kv_connector": "KVFerryConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {**SPEC_KEYS, "kvferry": overrides},
    }
