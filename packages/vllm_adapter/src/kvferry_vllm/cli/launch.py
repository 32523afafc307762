"""What `demo` and `serve` check before vLLM starts, where a mistake still gets a short error."""

from pathlib import Path

from kvferry.backends.memory import check_memory
from kvferry.config.schema import ServeSettings
from kvferry.errors import SettingError
from kvferry_vllm.versions import check_version


def check_launch(settings: ServeSettings) -> None:
    check_version(settings.vllm)
    check_memory(settings.host.bytes)
    if settings.model.startswith(("/", ".", "~")) and not Path(settings.model).exists():
        raise SettingError(f"model={settings.model} does not exist. Give a folder or a hub name.")


def has_gpu() -> bool:
    import torch

    # Counting, unlike `is_available`, leaves CUDA uninitialised, so vLLM can still fork.
    return torch.cuda.device_count() > 0
