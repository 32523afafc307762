"""Restores under speculative decoding, through vLLM's real scheduler with a scripted model."""

import pytest
from vllm.config import VllmConfig

from tests.vllm_adapter.checkpoints import save_checkpoint
from tests.vllm_adapter.engines import random_prompt, sampling_params
from tests.vllm_adapter.offloading import (
    connector,
    forget,
    offloading_engine,
    transfers,
    zero_group,
)
from tests.vllm_adapter.scripted import WORKER, next_token

PROMPT = random_prompt(200)
# The same first 12 blocks, but not the token after them, which the drafter's last KV has seen.
FORK = PROMPT[:192] + random_prompt(40, seed=1)


def answer(llm, prompt):
    """The cached tokens, the output, and the layers in which the model met wrong bytes."""
    params = sampling_params(30, logprobs=None)
    (result,) = llm.generate([{"prompt_token_ids": prompt}], params, use_tqdm=False)
    tokens = list(result.outputs[0].token_ids)
    assert tokens == [next_token(prompt + tokens[:index]) for index in range(30)]
    return result.num_cached_tokens, tokens, llm.collective_rpc("take_wrong_layers")[0]


# vLLM keeps a sliding window only at the end of a prompt, so the fork cannot resume there.
@pytest.mark.parametrize(
    ("family", "expected_hits"), [("llama", [192, 176, 224]), ("gemma3", [192, 0, 192])]
)
def test_a_drafters_kv_is_restored_only_where_it_is_right(
    checkpoint, tmp_path, monkeypatch, family, expected_hits
):
    # The CPU model runner refuses speculation, but it never runs here.
    monkeypatch.setattr(
        VllmConfig, "_get_standalone_cpu_model_runner_unsupported_features", lambda _: []
    )
    drafter = save_checkpoint("llama", tmp_path, num_hidden_layers=1)
    speculation = {"method": "eagle", "model": str(drafter), "num_speculative_tokens": 2}
    way_in = connector(offload_prompt_only=False)
    with offloading_engine(
        checkpoint(family), way_in, speculative_config=speculation, worker_cls=WORKER
    ) as llm:
        _, reply, _ = answer(llm, PROMPT)
        hits = []
        for prompt in (PROMPT, FORK, PROMPT + reply + [7] * 9):
            forget(llm)
            cached, _, wrong_layers = answer(llm, prompt)
            hits.append(cached)
            assert wrong_layers == set()
        assert hits == expected_hits

        for group in range(len(transfers().caches)):
            assert llm.reset_prefix_cache(reset_connector=True)
            answer(llm, PROMPT)
            zero_group(llm, group)
            forget(llm)
            assert answer(llm, PROMPT)[2], f"group {group} is not used"
