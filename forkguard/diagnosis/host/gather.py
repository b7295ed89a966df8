"""Gathers doctor's results from all ranks of a launcher in one rank, through the state directory.

The ranks of a job share one directory. In it, CONFIG is a hash of a host and an environment:

    rank.N.CONFIG.TOKEN   Every rank registers by creating this file.
    claim.CONFIG          The rank that creates this file runs the check for that CONFIG,
    result.CONFIG         and publishes the result here.

A rank that has published waits for the other results, and then renames the directory. Only one
rename can succeed, and that rank prints. The others exit when their registration disappears.
The printing rank is not fixed, because hosts may share no file system with rank 0.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import time
from typing import Callable, NamedTuple

from forkguard._util import ranks, trusted_paths
from forkguard._util.files import list_directory
from forkguard._util.text import digest
from forkguard.diagnosis.host import environment
from forkguard.diagnosis.host.model import HostCheck, RankResult, host_check_from_json
from forkguard.records.runs import layout

_LATE_RANK_SECONDS = 5.0
_TIMEOUTS_PER_CHECK = 6  # A check may run several rounds of probes, each up to --timeout.
_ABANDONED_AFTER_SECONDS = 3600


class Gathered(NamedTuple):
    results: list[RankResult]  # Empty if another rank prints them.
    world_size: int | None = None
    error: str | None = None  # why the shared directory could not be used


def _back_off(started: float) -> None:
    """Sleep longer as the wait goes on, since a thousand ranks may share one file server."""
    time.sleep(min(0.5, 0.005 + (time.monotonic() - started) / 20))


def _registered(names: list[str]) -> dict[int, str]:
    """Return the CONFIG of each rank that has a registration among these file names."""
    parts = (name.split(".") for name in names if name.startswith("rank."))
    return {int(part[1]): part[2] for part in parts if len(part) == 4 and part[1].isdecimal()}


class _Rendezvous:
    def __init__(self, rank: int, size: int | None, config: str, timeout: float) -> None:
        self._rank, self._size, self._timeout = rank, size, timeout
        self._root = os.path.join(os.path.dirname(layout.default_root()), "doctor")
        job = ranks.unique_job_identity() or ranks.recurring_job_identity()
        token = os.urandom(4).hex()
        self._directory = os.path.join(self._root, digest(job))
        self._renamed = f"{self._directory}.{token}"
        self._registration = f"{self._directory}/rank.{rank}.{config}.{token}"
        self._claim = f"{self._directory}/claim.{config}"
        self._draft = f"{self._claim}.draft"
        self._result = f"{self._directory}/result.{config}"
        self._own_files = [self._registration]

    def _take_directory(self) -> bool:
        try:
            os.rename(self._directory, self._renamed)
        except OSError:
            return False
        return True

    def _remove_leftovers(self) -> None:
        """If this rank is registered already, the directory belongs to a run that was killed."""
        if self._rank in _registered(list_directory(self._directory)) and self._take_directory():
            layout.remove_tree(self._renamed)
        for path in (os.path.join(self._root, name) for name in list_directory(self._root)):
            if 0 < layout.modified(path) < time.time() - _ABANDONED_AFTER_SECONDS:
                layout.remove_tree(path)

    def register(self) -> bool:
        """Return whether this rank got the claim, and so must run the check."""
        objection = trusted_paths.objection(self._root)
        if objection:
            raise PermissionError(errno.EACCES, objection, self._root)
        self._remove_leftovers()
        os.makedirs(os.path.dirname(self._root), 0o700, exist_ok=True)
        # Try twice: another doctor that is exiting may remove the empty root between two mkdirs.
        with contextlib.suppress(FileNotFoundError):
            os.makedirs(self._directory, 0o700, exist_ok=True)
        os.makedirs(self._directory, 0o700, exist_ok=True)
        layout.create_empty(self._registration)
        try:
            layout.create_empty(self._claim)
        except (FileExistsError, FileNotFoundError):
            return False  # If this rank was the last to register, the directory may be renamed.
        self._own_files += [self._claim, self._draft, self._result]
        return True

    def publish(self, own: RankResult) -> None:
        os.stat(self._registration)  # Raises if the other ranks have given up waiting.
        with open(self._draft, "w") as file:
            json.dump([own.host, own.check], file)
        os.rename(self._draft, self._result)

    def _is_wait_over(self, names: list[str], unchanged_for: float) -> bool:
        configs = _registered(names)
        if any(f"result.{config}" not in names for config in set(configs.values())):
            return unchanged_for > self._timeout * _TIMEOUTS_PER_CHECK
        is_complete = self._size is not None and len(configs) >= self._size
        return is_complete or unchanged_for > min(_LATE_RANK_SECONDS, self._timeout)

    def wait_for_results(self) -> bool:
        """Return whether this rank must print them."""
        previous: list[str] = []
        started = last_change = time.monotonic()
        while os.path.basename(self._registration) in (names := list_directory(self._directory)):
            if names != previous:
                previous, last_change = names, time.monotonic()
            if self._is_wait_over(names, time.monotonic() - last_change):
                return self._take_directory() or os.path.exists(self._registration)
            _back_off(started)
        return False

    def wait_for_printing_rank(self) -> bool:
        """Return False if the rank with the claim has died, so that this one must do the check."""
        started = time.monotonic()
        deadline = started + self._timeout * _TIMEOUTS_PER_CHECK * 2
        while os.path.exists(self._claim) and time.monotonic() < deadline:
            if not os.path.exists(self._registration):
                break
            _back_off(started)
        return not os.path.exists(self._registration)

    def read_results(self) -> list[RankResult]:
        configs = _registered(list_directory(self._renamed))
        published = {}
        for config in set(configs.values()):
            skip_damaged = contextlib.suppress(OSError, ValueError, TypeError)
            with skip_damaged, open(f"{self._renamed}/result.{config}") as file:
                host, check = json.load(file)
                published[config] = RankResult(host, None, host_check_from_json(check))
        return [
            published[config]._replace(rank=rank)
            for rank, config in sorted(configs.items())
            if config in published
        ]

    def close(self) -> None:
        layout.remove_tree(self._renamed)
        if os.path.exists(self._registration):
            for path in self._own_files:
                with contextlib.suppress(OSError):
                    os.unlink(path)
            with contextlib.suppress(OSError):
                os.rmdir(self._directory)
        with contextlib.suppress(OSError):
            os.rmdir(self._root)


def gather(check_host: Callable[[], HostCheck], python: str | None, timeout: float) -> Gathered:
    """Return what this process should print: under a launcher, nothing in all ranks but one."""
    host = os.uname().nodename
    rank, size = ranks.rank_and_size()

    def check() -> RankResult:
        return RankResult(host, rank, check_host())

    if rank is None or size == 1:
        return Gathered([check()], size)
    config = digest(ascii([host, python, environment.fabric_variables(os.environ)]))
    with contextlib.closing(_Rendezvous(rank, size, config, timeout)) as rendezvous:
        own = None
        try:
            if not rendezvous.register():
                return Gathered([] if rendezvous.wait_for_printing_rank() else [check()], size)
            own = check()
            rendezvous.publish(own)
        except OSError as error:
            return Gathered([own or check()], size, f"{error.filename}: {error.strerror}")
        must_print = rendezvous.wait_for_results()
        return Gathered((rendezvous.read_results() or [own]) if must_print else [], size)
