"""Options of this repository's own tests: the lane to run on, and how hard to try."""

from collections import defaultdict

import pytest
import torch

from tensorlaws._core.errors import UsageError
from tensorlaws._core.lane import LANES, open_lane
from tensorlaws._core.profile import PROFILES

pytest_plugins = ["pytester"]


def pytest_addoption(parser):
    parser.addoption("--device", choices=LANES, default="cpu", help="the lane to run on")
    parser.addoption("--profile", choices=list(PROFILES), default="quick", help="how hard to try")
    parser.addoption("--sweep", action="store_true", help="run what the other runs leave out")


def pytest_configure(config):
    config.addinivalue_line("markers", "lanes(*names): the lanes a test runs on (default: cpu)")
    config.addinivalue_line("markers", "sweep: slow, so it runs only with --sweep")
    config.addinivalue_line("markers", "sampled(n): --sweep runs all its cases, and other runs n")
    torch.set_num_threads(1)
    try:
        open_lane(config.getoption("--device"))
    except UsageError as error:
        raise pytest.UsageError(str(error)) from error


def pytest_report_header(config):
    lane = config.getoption("--device")
    others = ", ".join(name for name in LANES if name != lane)
    return f"torch {torch.__version__}, lane {lane} (not run: {others})"


def takes_samples(config):
    """Not on cuda, for which no workflow runs the sweep."""
    options = config.option
    return not options.sweep and options.profile == "quick" and options.device != "cuda"


def is_chosen(item, options):
    lanes = item.get_closest_marker("lanes")
    if options.device not in (lanes.args if lanes else ("cpu",)):
        return False
    if item.get_closest_marker("sweep"):
        return options.sweep
    return not options.sweep or bool(item.get_closest_marker("sampled"))


def beyond_the_samples(items):
    """For each test that is `sampled(n)`, all cases but n that are evenly spread."""
    cases_of = defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("sampled"):
            cases_of[item.function, marker.args[0]].append(item)
    for (_, count), cases in cases_of.items():
        sample = {number * len(cases) // count for number in range(count)}
        yield from (case for index, case in enumerate(cases) if index not in sample)


@pytest.hookimpl(trylast=True)  # after -k, so that a few cases that are asked for all run
def pytest_collection_modifyitems(config, items):
    chosen = {item for item in items if is_chosen(item, config.option)}
    if takes_samples(config):
        chosen -= set(beyond_the_samples(item for item in items if item in chosen))
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


@pytest.fixture(scope="session")
def is_sample(request):
    """Whether a `sampled` test may also do less in each of its cases."""
    return takes_samples(request.config)


@pytest.fixture(scope="session")
def device(request):
    return open_lane(request.config.getoption("--device")).device


@pytest.fixture(scope="session")
def profile(request):
    return request.config.getoption("--profile")
