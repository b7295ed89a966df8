"""pytest starts processes of its own. They are no part of the job, and must fail nothing."""

from __future__ import annotations

import contextlib
import os
import platform
from typing import Sized

import pytest

from forkguard._job import api


def make_early(has_junit_report: bool) -> None:
    """These may run `uname` once, and pytest calls them after a conftest file has started MPI."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        platform.platform()
    elif has_junit_report:
        platform.node()


class StartOfWorkers:
    """Keeps a profile from judging the forks by which xdist starts its workers."""

    def __init__(self) -> None:
        self._allowance = contextlib.ExitStack()
        self._unstarted = 0

    @pytest.hookimpl(optionalhook=True, trylast=True)
    def pytest_xdist_setupnodes(self, specs: Sized) -> None:
        self._unstarted = len(specs)
        self._allowance.enter_context(api.allow())

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_newgateway(self) -> None:
        self._unstarted -= 1
        if not self._unstarted:
            self._allowance.close()
