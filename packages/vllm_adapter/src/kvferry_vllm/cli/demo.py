"""`kvferry demo`: time a prompt cold, from vLLM's own cache, and restored from host memory."""

import logging
import os
from collections.abc import Sequence
from statistics import median
from typing import TYPE_CHECKING, Any

from kvferry.cli.report import Progress, Report, table
from kvferry.config.schema import DemoSettings
from kvferry_vllm.cli.launch import check_launch, has_gpu
from kvferry_vllm.cpu_platform import LOCAL_ONLY_ENVIRONMENT
from kvferry_vllm.plugins import CPU_PLATFORM_VARIABLE

if TYPE_CHECKING:
    from kvferry_vllm.cli.demo_engine import Answer

LOGPROB_TOLERANCE = 1e-4

_LABELS = {"cold": "cold", "engine_cache": "engine's cache", "restored": "restored by kvferry"}


def run(settings: DemoSettings) -> Report:
    check_launch(settings)
    progress = Progress(2 + settings.rounds)
    on_gpu = os.environ.get(CPU_PLATFORM_VARIABLE) != "1" and has_gpu()
    progress.step(f"Starting vLLM with {settings.model} on the {'GPU' if on_gpu else 'CPU'}")
    _prepare_environment(on_gpu)
    # vLLM reads the environment as it is imported.
    from kvferry_vllm.cli.demo_engine import open_engine

    answers: dict[str, list[Answer]] = {name: [] for name in _LABELS}
    with open_engine(settings, on_gpu) as engine:
        progress.step(f"Computing a prompt of {settings.prompt_tokens} tokens")
        answers["cold"].append(engine.answer())
        for number in range(1, settings.rounds + 1):
            progress.step(
                f"Round {number}: a hit, then the engine's cache is emptied, then a restore"
            )
            answers["engine_cache"].append(engine.answer())
            engine.empty_own_cache()
            answers["restored"].append(engine.answer())
        return summarise(settings, on_gpu, engine.copy_path(), answers)


def _prepare_environment(on_gpu: bool) -> None:
    quiet = {"VLLM_LOGGING_LEVEL": "ERROR", "TRANSFORMERS_VERBOSITY": "error"}
    logging.getLogger("torch.utils.cpp_extension").disabled = True
    # In this process, a start-up error arrives as itself rather than as a dead engine.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    for name, value in {**LOCAL_ONLY_ENVIRONMENT, **quiet}.items():
        os.environ.setdefault(name, value)
    if os.environ["VLLM_LOGGING_LEVEL"] == "ERROR":
        # A fall back to plain copies is only a warning, and must not be silenced with vLLM's.
        logging.getLogger("kvferry_kernels").setLevel(logging.WARNING)
        logging.getLogger("kvferry_kernels").addHandler(logging.StreamHandler())
    if not on_gpu:
        os.environ[CPU_PLATFORM_VARIABLE] = "1"


def summarise(
    settings: DemoSettings,
    on_gpu: bool,
    copy_path: Sequence[str],
    answers: dict[str, list["Answer"]],
) -> Report:
    # In a GPU's 16-bit arithmetic, a cold run differs from any cache hit, vLLM's own too.
    baseline = "engine_cache" if on_gpu else "cold"
    runs = {name: _figures(group, answers[baseline][0]) for name, group in answers.items()}
    cold, hit, restored = (runs[name]["first_token_seconds"] for name in _LABELS)
    document: dict[str, Any] = {
        "model": settings.model,
        "device": "gpu" if on_gpu else "cpu",
        "copy_path": list(copy_path),
        "prompt_tokens": settings.prompt_tokens,
        "compared_with": baseline,
        "runs": runs,
        "restored_over_engine_cache": restored / hit,
        "outputs_agree": runs["restored"]["agrees"],
    }
    rows = [
        (
            _LABELS[name],
            f"{figures['first_token_seconds'] * 1000:.1f} ms",
            figures["cached_tokens"],
            f"{figures['logprob_difference']:.1e}",
            "yes" if figures["agrees"] else "no",
        )
        for name, figures in runs.items()
    ]
    header = ("prompt", "first token", "cached tokens", "logprob difference", "outputs agree")
    text = (
        f"{table(header, rows)}\n\n"
        f"A restored first token came {cold / restored:.1f} times sooner than a cold one, and "
        f"took {restored / hit:.2f} times as long as a hit in the engine's cache.\n"
        f"Copy path: {' and '.join(copy_path)}, on the {document['device'].upper()}."
    )
    return Report(document, text, _failure(runs, _LABELS[baseline]))


def _figures(answers: Sequence["Answer"], expected: "Answer") -> dict[str, Any]:
    differences = [
        abs(ours - theirs)
        for answer in answers
        for ours, theirs in zip(answer.logprobs, expected.logprobs, strict=True)
    ]
    same_tokens = all(answer.tokens == expected.tokens for answer in answers)
    return {
        "first_token_seconds": median(answer.first_token_seconds for answer in answers),
        "cached_tokens": min(answer.cached_tokens for answer in answers),
        "logprob_difference": max(differences),
        "agrees": same_tokens and all(gap <= LOGPROB_TOLERANCE for gap in differences),
    }


def _failure(runs: dict[str, dict[str, Any]], baseline: str) -> str | None:
    restored, hit = runs["restored"], runs["engine_cache"]
    if not hit["cached_tokens"]:
        return "The prompt does not fill one of vLLM's blocks. Raise prompt_tokens."
    if restored["cached_tokens"] < hit["cached_tokens"]:
        return (
            f"Only {restored['cached_tokens']} of {hit['cached_tokens']} tokens were restored. "
            "Raise host.size, or lower prompt_tokens."
        )
    if not restored["agrees"]:
        return f"The restored output differs from the {baseline} run's. This is a fault in kvferry."
    return None
