"""A pytest plugin that picks the suite.

A bare `pytest` runs the quick suite: the tests that need no stack and are not marked `long`.
--full, -m, -k or a path runs all that it selects.
"""

from collections import Counter
from pathlib import Path

import pytest

from support import TESTS, stacks

_OTHER_MARKERS = {
    "long": "needs no stack, but takes too long for the quick suite",
    "slow": "is in tests/slow, which scripts/test-slow runs",
}
_FIXTURE_MARKERS = {"efa": "efa", "thread_forker": "cxx"}
_LEFT_OUT = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests that have a marker")


def pytest_configure(config):
    needs = {name: f"needs {what}" for name, (what, _) in stacks.STACKS.items()}
    for name, meaning in {**needs, **_OTHER_MARKERS}.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def _is_quick(config):
    is_chosen = config.option.full or config.option.markexpr or config.option.keyword
    return not is_chosen and all(Path(path).resolve() == TESTS for path in config.args)


def _markers(item):
    return {mark.name for mark in item.iter_markers()} & {*stacks.STACKS, *_OTHER_MARKERS}


@pytest.hookimpl(tryfirst=True)  # -m must see the markers that this adds.
def pytest_collection_modifyitems(config, items):
    for item in items:
        for fixture in _FIXTURE_MARKERS.keys() & item.fixturenames:
            item.add_marker(_FIXTURE_MARKERS[fixture])
        if TESTS / "slow" in item.path.parents:
            item.add_marker("slow")
    if _is_quick(config):
        left_out = [item for item in items if _markers(item)]
        config.hook.pytest_deselected(items=left_out)
        config.stash[_LEFT_OUT] = Counter(name for item in left_out for name in _markers(item))
        items[:] = [item for item in items if not _markers(item)]


@pytest.hookimpl(tryfirst=True)  # Before any fixture is set up.
def pytest_runtest_setup(item):
    stacks.current_markers = _markers(item)
    for stack in sorted(stacks.current_markers & stacks.STACKS.keys()):
        stacks.uses(stack)


def pytest_terminal_summary(terminalreporter, config):
    if not _is_quick(config):
        return
    counts = config.stash.get(_LEFT_OUT, {})  # Under xdist only the workers collect.
    terminalreporter.section("left out of the quick suite; scripts/test runs them")
    for name, (what, _) in stacks.STACKS.items():
        state = "present" if stacks.is_present(name) else "absent"
        count = f", tests: {counts[name]}" if name in counts else ""
        terminalreporter.line(f"{state:8} {what} (-m {name}{count})")
