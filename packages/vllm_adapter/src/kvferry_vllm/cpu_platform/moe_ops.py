"""Mixture-of-experts layers, an expert at a time. vLLM's CPU router is torch already."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn.functional import gelu, linear, silu

from kvferry_vllm.cpu_platform.settings import unsupported

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
}


def prepack_moe_weight(weight: Tensor, out: Tensor, instruction_set: str) -> None:
    out.copy_(weight)


def cpu_fused_moe(
    out: Tensor,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    shares: Tensor,
    choices: Tensor,
    already_weighted: bool,
    activation: str,
    instruction_set: str,
) -> None:
    """Sum, for each token, its chosen experts' outputs times their shares."""
    if activation not in _ACTIVATIONS or gate_up_bias is not None or down_bias is not None:
        raise unsupported("experts with biases or a clamped activation")
    total = x.new_zeros(x.shape).float()
    for expert in choices.unique().tolist():
        rows, ranks = (choices == expert).nonzero(as_tuple=True)
        gate, up = linear(x[rows], gate_up[expert]).chunk(2, dim=-1)
        result = linear(_ACTIVATIONS[activation](gate) * up, down[expert]).float()
        total[rows] += result if already_weighted else result * shares[rows, ranks, None]
    out.copy_(total)


OPS = (prepack_moe_weight, cpu_fused_moe)
