import json

from kvferry.cli.main import main
from kvferry_vllm.bench import scheduler_load


def test_every_manager_gets_the_same_traffic(capfd, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler_load, "_LEAST_REQUESTS", 1)
    # In a much smaller cache, the statistics' megabyte would outweigh the blocks.
    sizes = ["scheduler.blocks=[48000]", "scheduler.chain_blocks=64"]
    assert main(["bench", "suite=scheduler", *sizes, f"plot={tmp_path}/a.svg", "output=json"]) == 0
    rows = {row["manager"]: row for row in json.loads(capfd.readouterr().out)["results"]}
    assert list(rows) == ["vllm_lru", "vllm_arc", "lru", "arc", "learned"]
    for row in rows.values():
        assert row["requests"] == 1500
        assert row["loaded_per_request"] > 4
        # Each block's key alone takes this much.
        assert row["bytes_per_block"] > 69
    assert rows["lru"]["times_less"]["bytes_per_block"] > 3
    assert "vllm_arc" in (tmp_path / "a.svg").read_text()
