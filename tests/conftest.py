import os
import random
import signal
import sys

import numpy as np
import pytest
from support import browser

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with it ignored.


def _fail_if_skipped(report):
    if report.skipped and os.environ.get("NBROLLOUT_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"Skipped where everything should be installed: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """A test's networks start from the same weights in every run. Keras takes its seeds from Python's generator."""
    random.seed(0)
    np.random.seed(0)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)


def pytest_collection_modifyitems(items):
    """Files with browser tests go last. Playwright keeps an event loop running, and its processes are our children."""
    with_browser = {item.path for item in items if "chromium" in item.fixturenames}
    items.sort(key=lambda item: item.path in with_browser)


@pytest.fixture(scope="session")
def chromium():
    with browser.running_chromium() as running:
        yield running


@pytest.fixture(scope="session")
def lab(chromium, tmp_path_factory):
    """Serves JupyterLab and Notebook 7. Give each notebook a name of its own, and put the light theme back."""
    with browser.running_lab(chromium, tmp_path_factory.mktemp("lab")) as running:
        yield running


@pytest.fixture(scope="session")
def colab(chromium, tmp_path_factory):
    """A JupyterLab whose kernels and widget extensions have Colab's versions."""
    with browser.running_lab(chromium, tmp_path_factory.mktemp("colab"), packages=browser.colab_packages()) as running:
        yield running
