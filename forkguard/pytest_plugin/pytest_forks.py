"""Keeps the processes that pytest itself starts from failing the session."""

from __future__ import annotations

import contextlib
import os
import platform
from typing import Sized

import pytest

from forkguard._job import api


def prime_platform_cache(has_junit_report: bool) -> None:
    """pytest calls these after a conftest file may have started MPI. The first call can fork."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        platform.platform()
    elif has_junit_report:
        platform.node()


class XdistStartup:
    """Allows the forks by which xdist starts its workers."""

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
