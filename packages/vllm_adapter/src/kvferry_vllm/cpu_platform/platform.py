"""The platform class: what vLLM asks about the device, answered for a CPU with no kernels."""

import os
from typing import TYPE_CHECKING

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum, DeviceCapability
from vllm.utils.import_utils import resolve_obj_by_qualname

from kvferry_vllm.cpu_platform import batch_ops, mamba_ops, mla_ops, moe_ops, sampling_ops, settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

_DENSE_BACKEND = f"{__package__}.attention.TorchAttentionBackend"
_MLA_BACKEND = f"{__package__}.mla.TorchMlaBackend"

# Activation layers look these up when they are built, then run their torch code instead.
_UNCALLED_OPS = (
    "gelu_and_mul",
    "gelu_fast",
    "gelu_new",
    "gelu_quick",
    "gelu_tanh_and_mul",
    "silu_and_mul",
)


class TorchCpuPlatform(CpuPlatform):
    """vLLM's CPU platform, with torch functions in place of the kernels of its CPU build."""

    def __init__(self) -> None:
        settings.prepare_environment(os.environ)

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        # Naming the real one would select compiled kernels and, on x86, triton-cpu.
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls) -> None:
        for module in (batch_ops, mamba_ops, mla_ops, moe_ops, sampling_ops):
            for op in module.OPS:
                setattr(torch.ops._C, op.__name__, op)
        for name in _UNCALLED_OPS:
            setattr(torch.ops._C, name, None)

    @classmethod
    def pre_register_and_update(cls, parser: object = None) -> None:
        from vllm.model_executor.models import registry

        # vLLM inspects a new architecture in a child process, to keep CUDA out of this one.
        # With no CUDA to keep out, that only adds 20 s of imports to a first start.
        registry._run_in_subprocess = lambda fn: fn()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        settings.apply_defaults(vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        # The parent's version tunes for its kernels, and takes prefix caching away from MLA.
        settings.refuse_unsupported(vllm_config)

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: "AttentionBackendEnum | None",
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        path = _MLA_BACKEND if attn_selector_config.use_mla else _DENSE_BACKEND
        reasons = resolve_obj_by_qualname(path).validate_configuration(
            device_capability=DeviceCapability(0, 0), **attn_selector_config._asdict()
        )
        if reasons:
            raise settings.unsupported(f"this model's attention: {'; '.join(reasons)}")
        return path
