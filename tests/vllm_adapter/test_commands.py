import json
import re

import pytest

from kvferry.cli.main import main
from kvferry.config.schema import DemoSettings
from kvferry_vllm import versions
from kvferry_vllm.cli import demo, serve
from kvferry_vllm.cli.demo import Answer
from tests.vllm_adapter.server import http, server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_serve_restores_a_prefix_over_http(tmp_path):
    def complete(first_token):
        prompt = list(range(first_token, first_token + 100))
        body = {"model": MODEL, "prompt": prompt, "max_tokens": 4, "temperature": 0, "logprobs": 0}
        reply = json.loads(http(f"{url}/v1/completions", body))
        details = reply["usage"]["prompt_tokens_details"] or {}
        return reply["choices"][0]["logprobs"], details.get("cached_tokens", 0)

    flags = ["--dtype=float32", "--max-model-len=112", "--num-gpu-blocks-override=8"]
    flags.append("--enable-prompt-tokens-details")
    log = tmp_path / "serve.log"
    with server(log, [f"model={MODEL}", "host.size=90MiB", "policy=arc"], flags) as url:
        (cold, _), _, (restored, cached) = complete(1000), complete(2000), complete(1000)
        metrics = http(f"{url}/metrics")
    assert (cached, restored["tokens"]) == (96, cold["tokens"])
    assert restored["token_logprobs"] == pytest.approx(cold["token_logprobs"], abs=1e-4)
    loaded = re.search(r"^vllm:kv_offload_load_bytes_total\S* (\S+)", metrics, re.MULTILINE)
    assert float(loaded[1]) == 96 * 30 * 3 * 128 * 4
    assert "90 MiB of host memory holds 2,048 tokens; policy arc" in log.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("serve model=x -- --kv-transfer-config {}", "Remove --kv-transfer-config"),
        ("serve model=x -- --kv_offloading_size=4", "set host.size instead"),
        ("serve model=x", "set KVFERRY_CPU_PLATFORM=1"),
        ("serve model=x host.size=900TiB", "Lower host.size"),
        ("demo model=/no/such/model", "does not exist"),
    ],
)
def test_a_mistake_is_caught_before_vllm_starts(capfd, monkeypatch, arguments, message):
    monkeypatch.delenv("KVFERRY_CPU_PLATFORM")
    monkeypatch.setattr(serve, "has_gpu", lambda: False)
    assert main(arguments.split()) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line


def test_a_missing_vllm_is_named(capfd, monkeypatch):
    def not_found(name):
        raise versions.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(versions.metadata, "version", not_found)
    assert main(["demo"]) == 2
    assert "vLLM is not installed. Run: pip install" in capfd.readouterr().err


GOOD = Answer(0.1, 992, [5, 6], [-0.5, -1.0])


@pytest.mark.parametrize(
    ("restored", "failure"),
    [
        (GOOD, None),
        (GOOD._replace(tokens=[5, 7]), "differs"),
        (GOOD._replace(logprobs=[-0.5, -1.001]), "differs"),
        (GOOD._replace(logprobs=[-0.5, float("nan")]), "differs"),
        (GOOD._replace(cached_tokens=0), "Only 0 of 992 tokens were restored"),
    ],
)
def test_the_demo_fails_unless_every_restore_agrees(restored, failure):
    answers = {"cold": [GOOD], "engine_cache": [GOOD], "restored": [GOOD, restored]}
    report = demo.summarise(DemoSettings(model="x"), False, ["kernel"], answers)
    assert report.failure is None if failure is None else failure in report.failure
