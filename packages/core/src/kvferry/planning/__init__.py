"""Size a model's cache from its config.json, with neither torch nor vLLM."""

from kvferry.config.plan import PlanSettings
from kvferry.errors import SettingError
from kvferry.planning.fields import ModelFields
from kvferry.planning.hub import load_config
from kvferry.planning.layers import bytes_per_token, one_copy

__all__ = ["kv_bytes_per_token"]


def kv_bytes_per_token(model: str) -> int:
    """A token's bytes in all attention layers: one copy, in the default dtype, ignoring windows.

    `model` is a folder, a config.json or a name on the Hugging Face Hub.
    """
    settings = PlanSettings(model=model)
    size = bytes_per_token(one_copy(ModelFields.of(load_config(model), model), settings))
    if not size:
        raise SettingError(f"{model} has no attention layers, so it has no bytes per token.")
    return size
