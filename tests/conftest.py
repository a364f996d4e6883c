import os
from pathlib import Path

import pytest


def pytest_configure(config):
    """Only `-m cuda` sees a GPU. Many other tests rely on the CPU's repeating itself to the last digit."""
    if config.option.markexpr != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def assets():
    """The folder of reference exports and real data, which may not be redistributed with the project."""
    if "KQ_ASSETS" not in os.environ:
        pytest.skip("KQ_ASSETS is not set")
    return Path(os.environ["KQ_ASSETS"])
