"""The demo's engine: one prompt, asked again and again."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.inputs import TokensPrompt

from kvferry.config.overrides import kv_transfer_config
from kvferry.config.schema import DemoSettings
from kvferry.errors import KVFerryError
from kvferry_vllm.cli.demo import Answer

_NEW_TOKENS = 8
_WARM_UP_TOKENS = 40
_PORTS = ("Bergen", "Cadiz", "Dover", "Genoa", "Split", "Tallinn", "Valletta")


class DemoEngine:
    def __init__(self, llm: LLM, prompt_tokens: int, salt: str) -> None:
        self._llm, self._salt = llm, salt
        self._request_ids = count()
        self._prompt = self._timetable(prompt_tokens)

    def warm_up(self) -> None:
        """One-time costs should not count against the cold run."""
        self._generate(self._prompt[::-1][:_WARM_UP_TOKENS])

    def answer(self) -> Answer:
        return self._generate(self._prompt)

    def copy_path(self) -> list[str]:
        return self._llm.collective_rpc(_copy_strategies)[0]

    def empty_own_cache(self) -> None:
        """Drop what the engine holds, as other traffic would. kvferry keeps its copy."""
        if not self._llm.reset_prefix_cache():
            raise KVFerryError("vLLM would not empty its prefix cache.")

    def _generate(self, prompt: list[int]) -> Answer:
        engine = self._llm.llm_engine
        sampling = SamplingParams(
            temperature=0, max_tokens=_NEW_TOKENS, logprobs=0, ignore_eos=True, detokenize=False
        )
        start, seconds = time.perf_counter(), 0.0
        salted = TokensPrompt(prompt_token_ids=prompt, cache_salt=self._salt)
        engine.add_request(str(next(self._request_ids)), salted, sampling)
        results: list[Any] = []
        while engine.has_unfinished_requests():
            results += engine.step()
            if results and not seconds:
                seconds = time.perf_counter() - start
        output = results[-1].outputs[0]
        tokens = list(output.token_ids)
        logprobs = [top[token].logprob for token, top in zip(tokens, output.logprobs, strict=True)]
        return Answer(seconds, results[-1].num_cached_tokens, tokens, logprobs)

    def _timetable(self, length: int) -> list[int]:
        text = "".join(
            f"Ferry {line} leaves {_PORTS[line % 7]} at {line * 5 % 24}:{line * 7 % 60:02}.\n"
            for line in range(length // 4)
        )
        return list(self._llm.get_tokenizer().encode(text))[:length]


@contextmanager
def open_engine(settings: DemoSettings, on_gpu: bool, salt: str) -> Iterator[DemoEngine]:
    try:
        llm = LLM(
            settings.model,
            dtype="auto" if on_gpu else "float32",
            max_model_len=settings.prompt_tokens + _NEW_TOKENS,
            max_num_seqs=1,
            enable_prefix_caching=True,
            use_tqdm_on_load=False,
            kv_transfer_config=KVTransferConfig(**kv_transfer_config(settings)),
        )
    except KVFerryError:
        raise
    except (OSError, ValueError) as error:
        raise KVFerryError(
            f"vLLM could not start: {_cause(error)}\n"
            f"Check model={settings.model} and prompt_tokens={settings.prompt_tokens}."
        ) from error
    try:
        yield DemoEngine(llm, settings.prompt_tokens, salt)
    finally:
        llm.llm_engine.engine_core.shutdown()


def _copy_strategies(worker: object) -> list[str]:
    connector: Any = get_kv_transfer_group()
    return list(connector.connector_worker.worker.transfers.strategies)


def _cause(error: Exception) -> str:
    # pydantic puts a heading before the message that matters.
    text = error.errors()[0]["msg"] if hasattr(error, "errors") else str(error)
    return str(text).strip().partition("\n")[0].partition(". ")[0]
