"""Run ids, and the directories that hold a run's records."""

from __future__ import annotations

import contextlib
import os
import re
import time
from typing import NamedTuple

from forkguard import launchers

KEPT_RUNS = 20
KEPT_DAYS = 30

_RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}|job-[0-9a-f]{12}")
_RECORD_FILE = re.compile(r"(.*)-(\d{1,9})-\d+\.(jsonl|lost)")
_UNGUARDED_FILE = re.compile(r"unguarded-[0-9a-f]{16}\.jsonl")
_TURNS = ".turns"
_LIVE = ".live"  # See csrc/output/live.h.

# Their times order the runs. They are empty, so they have no format.
_STARTED, _ENDED = ".started", ".ended"


class Run(NamedTuple):
    id: str
    directory: str
    is_default: bool  # The directory is one of ours, in the user's state directory.


def user_directory(variable: str, default: str) -> str:
    """Return forkguard's part of one of the XDG base directories."""
    base = os.environ.get(variable, "")
    return os.path.join(base if os.path.isabs(base) else os.path.expanduser(default), "forkguard")


def default_root() -> str:
    return os.path.abspath(os.path.join(user_directory("XDG_STATE_HOME", "~/.local/state"), "runs"))


def inherited_id() -> str | None:
    run_id = os.environ.get("FORKGUARD_RUN", "")
    return run_id if _RUN_ID.fullmatch(run_id) else None


def _digest(text: str) -> str:
    from hashlib import sha256

    return sha256(os.fsencode(text)).hexdigest()[:12]


def _claim_turn(turns: str) -> int:
    """Tell apart jobs that look alike: a rank that comes a second time begins the next one."""
    try:
        os.makedirs(turns, 0o700, exist_ok=True)
        turn = max((int(name) for name in os.listdir(turns) if name.isdecimal()), default=0)
        while True:
            os.makedirs(os.path.join(turns, str(turn)), 0o700, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                _touch(os.path.join(turns, str(turn), launchers.rank_label()))
                return turn
            _remove_tree(os.path.join(turns, str(turn - 1)))
            turn += 1
    except OSError:
        return 0


def new_id(out: str | None) -> str:
    """Return an id that every rank of one job arrives at by itself, or else a fresh one."""
    if not launchers.is_inside_launcher():
        return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
    identity = launchers.unique_job_identity()
    if identity is None:
        identity = launchers.recurring_job_identity()
        home = out or default_root()
        with contextlib.suppress(OSError):
            os.makedirs(home, 0o700, exist_ok=True)
        identity += f" {_claim_turn(os.path.join(home, _TURNS, _digest(identity)))}"
    return f"job-{_digest(identity)}"


def writer_of(name: str) -> tuple[str, int] | None:
    """Return the host and the pid that a record file's name gives."""
    match = _RECORD_FILE.fullmatch(name)
    return (match[1], int(match[2])) if match else None


def is_record_name(name: str) -> bool:
    return bool(_RECORD_FILE.fullmatch(name) or _UNGUARDED_FILE.fullmatch(name))


def locate(run_id: str, out: str | None) -> Run:
    return Run(run_id, out or os.path.join(default_root(), run_id), out is None)


def live_directory(run: Run, topic: str) -> str:
    """Return a place for files by which the ranks of a running job reach each other."""
    return os.path.join(run.directory, _LIVE, _digest(f"{run.id} {topic}"))


def _touch(path: str) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))


def _remove_tree(path: str) -> None:
    from shutil import rmtree

    rmtree(path, ignore_errors=True)


def begin(run: Run) -> str | None:
    """Make the run's directory. Return why records cannot be kept there, if so."""
    try:
        os.makedirs(run.directory, 0o700, exist_ok=True)
        if not os.access(run.directory, os.W_OK | os.X_OK):
            return "it is read-only"
        if run.is_default:
            with contextlib.suppress(FileExistsError):  # Another rank was first.
                _touch(os.path.join(run.directory, _STARTED))
                _prune(keep=run.directory)
    except OSError as error:
        return error.strerror
    return None


def end(run: Run) -> None:
    if run.is_default:
        with contextlib.suppress(OSError):
            _touch(os.path.join(run.directory, _ENDED))


def _modified(path: str) -> float:
    try:
        return os.lstat(path).st_mtime
    except OSError:
        return 0.0


def default_runs() -> list[str]:
    """Return the directories of the runs that were made without --out, newest first."""
    try:
        with os.scandir(default_root()) as entries:
            directories = [
                entry.path
                for entry in entries
                if _RUN_ID.fullmatch(entry.name) and entry.is_dir(follow_symlinks=False)
            ]
    except OSError:
        return []

    def started(directory: str) -> tuple[float, str]:
        return _modified(os.path.join(directory, _STARTED)), directory

    return sorted(directories, key=started, reverse=True)


def _is_running(names: list[str]) -> bool | None:
    """Judge a run by its files' names. None when this host cannot tell."""
    if _ENDED in names:
        return False
    writers = [match for match in map(writer_of, names) if match]
    local = [writer for writer in writers if writer[0] == os.uname().nodename]
    if any(os.path.exists(f"/proc/{writer[1]}") for writer in local):
        return True
    return False if local and len(local) == len(writers) else None


def _prune_one(directory: str, is_surplus: bool) -> None:
    cutoff = time.time() - KEPT_DAYS * 86400
    if not is_surplus and _modified(directory) >= cutoff:
        return
    names = os.listdir(directory)
    paths = [os.path.join(directory, name) for name in names]
    is_running = _is_running(names)
    if is_running or (is_running is None and max(map(_modified, [directory, *paths])) >= cutoff):
        return
    # Whatever the user saved there stays, and the directory with it.
    for name, path in zip(names, paths):
        if name in (_STARTED, _ENDED) or is_record_name(name):
            os.unlink(path)
    _remove_tree(os.path.join(directory, _LIVE))
    os.rmdir(directory)


def _prune(keep: str) -> None:
    for position, directory in enumerate(default_runs()):
        if directory != keep:
            with contextlib.suppress(OSError):  # Another job may be pruning too.
                _prune_one(directory, is_surplus=position >= KEPT_RUNS)
    turns = os.path.join(default_root(), _TURNS)
    for name in os.listdir(turns) if os.path.isdir(turns) else ():
        if _modified(os.path.join(turns, name)) < time.time() - KEPT_DAYS * 86400:
            _remove_tree(os.path.join(turns, name))
