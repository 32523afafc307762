"""The two steps of sampling that vLLM's CPU sampler leaves to compiled kernels."""

import numpy as np
import torch
from torch import Tensor


def gumbel_sample_cpu(
    logits: Tensor,
    requests: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """Draw a token for each row: the largest logit, after Gumbel noise unless greedy."""
    tokens = logits.argmax(-1)
    for row, request in enumerate(requests.tolist()):
        if temperature := float(temperatures[request]):
            # Seed and position alone fix the noise, so batching and preemption change no draw.
            generator = np.random.default_rng([int(seeds[request]) % 2**64, int(positions[row])])
            noise = torch.from_numpy(generator.gumbel(size=logits.shape[1]))
            scores = logits[row] / temperature if apply_temperature else logits[row]
            tokens[row] = (scores + noise).argmax()
    return tokens


def apply_logit_bias_cpu(
    logits: Tensor,
    requests: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed_tokens: Tensor,
    bias_counts: Tensor,
    biased_tokens: Tensor,
    biases: Tensor,
    min_lengths: Tensor,
    stop_counts: Tensor,
    has_grammar: Tensor,
    stop_tokens: Tensor,
    any_grammar: bool,
) -> None:
    """Apply `allowed_token_ids`, `logit_bias` and `min_tokens`, in place."""
    for scores, request, position in zip(logits, requests.tolist(), positions, strict=True):
        if count := int(allowed_counts[request]):
            banned = torch.ones_like(scores, dtype=torch.bool)
            banned[allowed_tokens[request, :count]] = False
            scores.masked_fill_(banned, -torch.inf)

        count = int(bias_counts[request])
        scores[biased_tokens[request, :count]] += biases[request, :count]

        if position + 1 < min_lengths[request]:
            stops = stop_tokens[request, : int(stop_counts[request])]
            stop_scores = scores[stops]
            scores[stops] = -torch.inf
            # A finished grammar allows nothing but stopping, and outranks `min_tokens`.
            if has_grammar[request] and scores.isneginf().all():
                scores[stops] = stop_scores


OPS = (gumbel_sample_cpu, apply_logit_bias_cpu)
