"""Options of this repository's own tests: the lane to run on, and how hard to try."""

import pytest
import torch

from tensorlaws._core.errors import UsageError
from tensorlaws._core.lane import LANES, open_lane
from tensorlaws._core.profile import PROFILES

pytest_plugins = ["pytester"]


def pytest_addoption(parser):
    parser.addoption("--device", choices=LANES, default="cpu", help="the lane to run on")
    parser.addoption("--profile", choices=list(PROFILES), default="quick", help="how hard to try")
    parser.addoption("--sweep", action="store_true", help="run the whole sweeps, and only those")


def pytest_configure(config):
    config.addinivalue_line("markers", "lanes(*names): the lanes a test runs on (default: cpu)")
    config.addinivalue_line("markers", "sweep: takes every op, so it runs only with --sweep")
    torch.set_num_threads(1)
    try:
        open_lane(config.getoption("--device"))
    except UsageError as error:
        raise pytest.UsageError(str(error)) from error


def pytest_report_header(config):
    lane = config.getoption("--device")
    others = ", ".join(name for name in LANES if name != lane)
    return f"torch {torch.__version__}, lane {lane} (not run: {others})"


def pytest_collection_modifyitems(config, items):
    def belongs(item):
        marker = item.get_closest_marker("lanes")
        is_on_lane = config.getoption("--device") in (marker.args if marker else ("cpu",))
        return is_on_lane and config.getoption("--sweep") == bool(item.get_closest_marker("sweep"))

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


@pytest.fixture(scope="session")
def device(request):
    return open_lane(request.config.getoption("--device")).device


@pytest.fixture(scope="session")
def profile(request):
    return request.config.getoption("--profile")
