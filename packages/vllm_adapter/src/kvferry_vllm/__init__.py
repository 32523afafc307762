"""kvferry inside vLLM. Importing this package is cheap: vLLM loads when a class is asked for."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvferry_vllm.connector import KVFerryConnector
    from kvferry_vllm.spec import KVFerrySpec

__all__ = ["KVFerryConnector", "KVFerrySpec"]

_MODULES = {"KVFerryConnector": "connector", "KVFerrySpec": "spec"}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
