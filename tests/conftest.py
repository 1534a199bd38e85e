import os
import signal

import pytest
from hypothesis import settings

settings.register_profile("qtvm", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("qtvm")

# Test processes run side by side, and idle threads that spin would take each other's cores.
os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "TVM_THREAD_POOL_SPIN_COUNT": "200"}

# A shell starts background jobs with Ctrl-C ignored, which the tests' children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_cache_and_lock(tmp_path_factory):
    """The tests neither read the user's cache nor wait for the user's jobs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QTVM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("QTVM_LOCK_DIR", str(tmp_path_factory.mktemp("lock")))
        patch.setenv("ORT_DISABLE_TELEMETRY", "1")
        yield


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """A dataset that tests.colours.ColourNet classifies correctly."""
    from tests.colours import write_dataset

    return write_dataset(tmp_path_factory.mktemp("colours"))
