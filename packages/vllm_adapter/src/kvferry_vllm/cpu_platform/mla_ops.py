"""The decode step of multi-head latent attention. vLLM's prefill for it is torch already."""

from torch import Tensor


def mla_decode_kvcache(
    out: Tensor, query: Tensor, cache: Tensor, scale: float, block_tables: Tensor, lengths: Tensor
) -> None:
    """All heads share a token's one cached vector: it is the key, and its start is the value."""
    block_size = cache.shape[1]
    for row, length in enumerate(lengths.tolist()):
        blocks = block_tables[row, : -(-length // block_size)]
        latents = cache[blocks].flatten(0, 1)[:length].float()
        weights = (query[row].float() @ latents.T * scale).softmax(-1)
        out[row] = weights @ latents[:, : out.shape[-1]]


OPS = (mla_decode_kvcache,)
