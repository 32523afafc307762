import functools
import os

import pytest

from kvferry_vllm.cpu_platform import LOCAL_ONLY_ENVIRONMENT
from kvferry_vllm.plugins import CPU_PLATFORM_VARIABLE

# vLLM picks its platform once, on import, which is before any fixture runs.
os.environ.update({CPU_PLATFORM_VARIABLE: "1", **LOCAL_ONLY_ENVIRONMENT})


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(family, seed=0)` is the folder of a tiny model, saved once a session."""
    from tests.vllm_adapter.checkpoints import save_checkpoint

    @functools.cache
    def saved(family, seed=0):
        return save_checkpoint(family, tmp_path_factory.mktemp(family), seed)

    return saved
