"""The bookkeeping of a step, under the names that vLLM's CPU model runner calls.

`requests[i]` is the row of the runner's state tables that belongs to the batch's i-th request,
and `query_starts[i]` is where that request's tokens start in the batch. The runner refuses
speculative decoding, so a request samples at most one token a step and has no drafts.
"""

from collections.abc import Iterator

import torch
from torch import Tensor


def _spans(requests: Tensor, query_starts: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each request with the start and end of its tokens."""
    starts = query_starts.tolist()
    return zip(requests.tolist(), starts, starts[1:], strict=False)


def init_cpu_memory_env(memory_nodes: list[int]) -> None:
    """NUMA placement is left to the operating system."""


def gather_block_table_cpu(
    block_table: Tensor, out: Tensor, requests: Tensor, block_counts: Tensor, padded_rows: int
) -> None:
    for row, request in enumerate(requests.tolist()):
        count = int(block_counts[request])
        out[row, :count] = block_table[request, :count]


def compute_slot_mapping_cpu(
    block_table: Tensor,
    slots: Tensor,
    requests: Tensor,
    query_starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding_slot: int,
) -> None:
    slots.fill_(padding_slot)
    if not enabled:
        return
    for request, start, end in _spans(requests, query_starts):
        position = positions[start:end]
        blocks = block_table[request, position // block_size].long()
        slots[start:end] = blocks * block_size + position % block_size


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    draft_lookahead: Tensor,
    requests: Tensor,
    query_starts: Tensor,
    tokens: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    for request, start, end in _spans(requests, query_starts):
        done = int(computed[request])
        if done < prefill_lengths[request]:
            input_ids[start:end] = tokens[request, done : done + end - start]


def prepare_pos_seq_lens_cpu(
    requests: Tensor, query_starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    lengths.zero_()
    for row, (request, start, end) in enumerate(_spans(requests, query_starts)):
        done = int(computed[request])
        positions[start:end] = torch.arange(done, done + end - start)
        lengths[row] = done + end - start


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    requests: Tensor,
    last_sampled: Tensor,
    query_starts: Tensor,
    lengths: Tensor,
    prefill_lengths: Tensor,
    *speculation: object,
) -> Tensor:
    """Feed decoding requests their last token; return the rows that need logits."""
    last_rows = query_starts[1 : len(requests) + 1].long() - 1
    decoding = lengths[: len(requests)] > prefill_lengths[requests]
    input_ids[last_rows[decoding]] = last_sampled[requests[decoding], 0].to(input_ids.dtype)
    return last_rows


def post_update_cpu(
    requests: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    penalty_counts: None,
    sampled: Tensor,
    sampled_counts: Tensor,
    rejected_counts: Tensor,
    query_starts: Tensor | None,
    tokens: Tensor,
    total_lengths: Tensor,
) -> None:
    """Append the sampled tokens and count the step's tokens as computed."""
    for row, request in enumerate(requests.tolist()):
        if request < 0:  # it ended while a later pipeline stage was sampling for it
            continue
        if sampled_counts[row]:
            last_sampled[request] = sampled[row, 0]
            # The token that fills the context is never fed back, and has no column.
            length = int(total_lengths[request])
            tokens[request, length : length + 1] = sampled[row, 0]
            total_lengths[request] += 1
        if query_starts is not None:
            computed[request] += query_starts[row + 1] - query_starts[row]


def get_prompt_logprobs_token_ids_cpu(
    token_count: int, query_starts: Tensor, requests: Tensor, computed: Tensor, tokens: Tensor
) -> Tensor:
    """For each token of the batch, the one that follows it in its request."""
    following = torch.zeros(token_count, dtype=torch.int64)
    for request, start, end in _spans(requests, query_starts):
        first = int(computed[request]) + 1
        known = tokens[request, first : first + end - start]
        following[start : start + len(known)] = known
    return following


OPS = (
    init_cpu_memory_env,
    gather_block_table_cpu,
    compute_slot_mapping_cpu,
    prepare_prefill_inputs_cpu,
    prepare_pos_seq_lens_cpu,
    combine_sampled_and_draft_tokens_cpu,
    post_update_cpu,
    get_prompt_logprobs_token_ids_cpu,
)
