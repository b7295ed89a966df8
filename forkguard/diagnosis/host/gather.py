"""Brings the examinations of a launcher's ranks to one of them, through the state directory.

Every rank signs in. Of the ranks with one host and one setting, the first examines and posts the
result. Whoever sees all results renames the directory, which only one can do, and prints. Where
hosts share no directory, each waits a little for the others and then prints its own.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import time
from hashlib import sha256
from typing import Callable, Iterator, NamedTuple

from forkguard._util import ranks, trusted_paths
from forkguard.diagnosis.host import environment
from forkguard.diagnosis.host.machine import entries
from forkguard.diagnosis.host.model import Examination, Member, read_examination
from forkguard.records import runs

_SECONDS_FOR_THE_NEXT_RANK = 5.0
_LIMITS_PER_EXAMINATION = 6  # It may run several rounds of trials.
_ABANDONED_AFTER_SECONDS = 3600


class Gathered(NamedTuple):
    examinations: list[tuple[Member, Examination]]
    world_size: int | None = None
    obstacle: str | None = None  # why this rank could not meet the others


def _digest(value: object) -> str:
    return sha256(ascii(value).encode()).hexdigest()[:16]


def _pauses() -> Iterator[None]:
    """Polls ever more rarely, since a thousand ranks may share one file server."""
    started = time.monotonic()
    while True:
        yield
        time.sleep(min(0.5, 0.005 + (time.monotonic() - started) / 20))


def _signed_in(names: list[str]) -> dict[int, str]:
    """Return each rank's setting."""
    parts = (name.split(".") for name in names if name.startswith("rank."))
    return {int(part[1]): part[2] for part in parts if len(part) == 4 and part[1].isdecimal()}


class _Meeting:
    def __init__(self, rank: int, size: int | None, setting: str, seconds: float) -> None:
        self._rank, self._size, self._setting, self._seconds = rank, size, setting, seconds
        self._root = os.path.join(os.path.dirname(runs.default_root()), "doctor")
        job = ranks.unique_job_identity() or ranks.recurring_job_identity()
        self._directory = os.path.join(self._root, _digest(job))
        self._token = os.urandom(4).hex()
        self._signature = f"{self._directory}/rank.{rank}.{setting}.{self._token}"
        self._result = f"{self._directory}/result.{setting}"
        self._taken = f"{self._directory}.{self._token}"
        self._own_files = [self._signature]

    def _take(self) -> bool:
        try:
            os.rename(self._directory, self._taken)
        except OSError:
            return False
        return True

    def _clear_what_killed_runs_left(self) -> None:
        if self._rank in _signed_in(entries(self._directory)) and self._take():
            shutil.rmtree(self._taken, ignore_errors=True)
        for path in (os.path.join(self._root, name) for name in entries(self._root)):
            with contextlib.suppress(OSError):
                if os.lstat(path).st_mtime < time.time() - _ABANDONED_AFTER_SECONDS:
                    shutil.rmtree(path)

    def _create(self, path: str) -> None:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))

    def sign_in(self) -> bool:
        """Return whether this rank is the one to examine."""
        objection = trusted_paths.objection(self._root)
        if objection:
            raise PermissionError(errno.EACCES, objection, self._root)
        self._clear_what_killed_runs_left()
        os.makedirs(os.path.dirname(self._root), 0o700, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # Another doctor may just be tidying up.
            os.makedirs(self._directory, 0o700, exist_ok=True)
        os.makedirs(self._directory, 0o700, exist_ok=True)
        self._create(self._signature)
        claim = f"{self._directory}/claim.{self._setting}"
        try:
            self._create(claim)
        except (FileExistsError, FileNotFoundError):  # Ours may be the signature that was awaited.
            return False
        self._own_files += [claim, f"{claim}.draft", self._result]
        return True

    def post(self, host: str, examination: Examination) -> None:
        os.stat(self._signature)  # Else the others have given up on us.
        draft = f"{self._directory}/claim.{self._setting}.draft"
        with open(draft, "w") as file:
            json.dump([host, examination], file)
        os.rename(draft, self._result)

    def _is_time_to_print(self, names: list[str], silence: float) -> bool:
        ranks = _signed_in(names)
        if any(f"result.{setting}" not in names for setting in set(ranks.values())):
            return silence > self._seconds * _LIMITS_PER_EXAMINATION
        is_complete = self._size is not None and len(ranks) >= self._size
        return is_complete or silence > min(_SECONDS_FOR_THE_NEXT_RANK, self._seconds)

    def wait_as_examiner(self) -> bool:
        """Return whether this rank is the one to print."""
        known: list[str] = []
        last_news = time.monotonic()
        for _ in _pauses():
            names = entries(self._directory)
            if os.path.basename(self._signature) not in names:
                break
            if names != known:
                known, last_news = names, time.monotonic()
            if self._is_time_to_print(names, time.monotonic() - last_news):
                return self._take() or os.path.exists(self._signature)
        return False

    def wait_as_guest(self) -> bool:
        """Return whether this rank's examiner is lost."""
        deadline = time.monotonic() + self._seconds * _LIMITS_PER_EXAMINATION * 2
        for _ in _pauses():
            is_claimed = os.path.exists(f"{self._directory}/claim.{self._setting}")
            if not os.path.exists(self._signature):
                break
            if not is_claimed or time.monotonic() > deadline:
                return True
        return False

    def results(self) -> list[tuple[Member, Examination]]:
        ranks = _signed_in(entries(self._taken))
        posted = {}
        for setting in set(ranks.values()):
            damage = contextlib.suppress(OSError, ValueError, TypeError)
            with damage, open(f"{self._taken}/result.{setting}") as file:
                host, document = json.load(file)
                posted[setting] = host, read_examination(document)
        return [
            (Member(posted[setting][0], rank), posted[setting][1])
            for rank, setting in sorted(ranks.items())
            if setting in posted
        ]

    def close(self) -> None:
        shutil.rmtree(self._taken, ignore_errors=True)
        if os.path.exists(self._signature):
            for path in self._own_files:
                with contextlib.suppress(OSError):
                    os.unlink(path)
            with contextlib.suppress(OSError):
                os.rmdir(self._directory)
        with contextlib.suppress(OSError):
            os.rmdir(self._root)


def gather(examine: Callable[[], Examination], python: str | None, seconds: float) -> Gathered:
    """Return what this process should print: under a launcher, nothing in all ranks but one."""
    host = os.uname().nodename
    rank, size = ranks.rank_and_size()
    me = Member(host, rank)
    if rank is None or size == 1:
        return Gathered([(me, examine())], size)

    setting = _digest([host, python, environment.steering(os.environ)])
    with contextlib.closing(_Meeting(rank, size, setting, seconds)) as meeting:
        try:
            is_examiner = meeting.sign_in()
        except OSError as error:
            return Gathered([(me, examine())], size, f"{error.filename}: {error.strerror}")
        if not is_examiner:
            return Gathered([(me, examine())] if meeting.wait_as_guest() else [], size)

        own = examine()
        try:
            meeting.post(host, own)
        except OSError as error:
            return Gathered([(me, own)], size, f"{error.filename}: {error.strerror}")
        if not meeting.wait_as_examiner():
            return Gathered([], size)
        return Gathered(meeting.results() or [(me, own)], size)
