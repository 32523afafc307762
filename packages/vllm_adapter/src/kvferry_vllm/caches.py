"""Describe vLLM's live KV cache to the kernels, one `Blocks` for each offloaded group."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kvferry.specs.dtypes import DTYPE_BYTES
from kvferry.specs.layouts import PageShape
from kvferry_kernels.blocks import Blocks, Layer
from kvferry_kernels.detect import detect_layer, opaque_layer
from kvferry_vllm import vllm_api as vllm
from kvferry_vllm.cpu_platform import ATTENTION_BACKEND_NAME


def describe_opaque(caches: vllm.CanonicalKVCaches) -> list[Blocks]:
    """All that a bare spec is shown: `[blocks, page bytes]` tensors."""
    num_blocks = len(caches.tensors[0].tensor)
    pages = [
        [caches.tensors[ref.tensor_idx].tensor[:, : ref.page_size_bytes] for ref in refs]
        for refs in caches.group_data_refs
    ]
    return [
        Blocks(tuple(opaque_layer(page, num_blocks, "a bare spec") for page in group), num_blocks)
        for group in pages
    ]


def describe_typed(
    tensors: Mapping[str, torch.Tensor],
    group_specs: Sequence[Mapping[str, vllm.KVCacheSpec]],
    num_blocks: int,
    modules: Mapping[str, Any],
) -> list[Blocks]:
    """`tensors`, each group's specs and the model's `modules` are by layer name."""
    groups = []
    for specs in group_specs:
        # Layers that share one cache are copied once.
        layers = {
            tensors[name].data_ptr(): _describe(tensors[name], spec, num_blocks, modules.get(name))
            for name, spec in specs.items()
        }
        groups.append(Blocks(tuple(layers.values()), num_blocks))
    return groups


def layer_specs(group: Any) -> dict[str, vllm.KVCacheSpec]:
    """A cache group's specs by layer name."""
    if hasattr(group, "kv_cache_specs"):
        return dict(group.kv_cache_specs)
    # vLLM 0.34 gives a group one spec, which may wrap those of its layers.
    wrapped = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    return {name: wrapped.get(name, group.kv_cache_spec) for name in group.layer_names}


def _describe(tensor: torch.Tensor, spec: vllm.KVCacheSpec, num_blocks: int, module: Any) -> Layer:
    backend = _backend(module, spec)
    dtype = str(getattr(spec, "dtype", None)).removeprefix("torch.")
    kernel_blocks = len(tensor) // num_blocks
    if (
        not isinstance(spec, vllm.AttentionSpec)
        or spec.tokens_per_state != 1
        or dtype not in DTYPE_BYTES
        or tensor.dim() != 4
    ):
        return opaque_layer(tensor, num_blocks, backend)
    shape = PageShape(
        block_size=spec.block_size,
        num_kv_heads=spec.num_kv_heads,
        head_size=spec.head_size,
        head_size_v=spec.head_size_v,
        dtype=dtype,
        kernel_block_size=spec.block_size // kernel_blocks,
    )
    return detect_layer(tensor, shape, num_blocks, backend)


def _backend(module: Any, spec: vllm.KVCacheSpec) -> str:
    """The name under which core knows this layer's backend, or its layout."""
    if not hasattr(module, "get_attn_backend"):
        return "an unknown backend"
    name = str(module.get_attn_backend().get_name())
    if name == ATTENTION_BACKEND_NAME:
        return "dense"
    # AITER calls itself FLASH_ATTN, and ROCM_ATTN shuffles V when a fused kernel writes it.
    shuffled_aiter = name == "FLASH_ATTN" and getattr(spec, "num_head_slots", None) == 2
    shuffled_rocm = getattr(getattr(module, "impl", None), "_use_interleaved_v_cache", False)
    return "rocm_shuffled" if shuffled_aiter or shuffled_rocm else name
