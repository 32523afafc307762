import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvferry_kernels.copiers.triton_launcher import DEPTHS, WORDS


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_every_variant_compiles_to_wide_accesses_without_spills(target):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_gate", target]
    findings = json.loads(
        subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2])
    )
    assert len(findings["variants"]) == len(DEPTHS) * len(WORDS)
    assert findings["recompiled"] == 0, "a count or an address would compile a kernel while serving"
    # On AMD the table itself is read with wide loads, in narrow variants too.
    table_loads = {v["depth"]: v["wide_loads"] for v in findings["variants"] if v["unit"] == 1}
    for variant in findings["variants"]:
        assert (variant["spilled"], variant["shared"]) == (0, 0), variant
        if variant["unit"] == 16:
            data_loads = variant["wide_loads"] - table_loads[variant["depth"]]
            assert data_loads == variant["wide_stores"] == variant["stores"] >= 4, variant
