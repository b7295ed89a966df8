"""Run ids, and the directories that hold a run's records."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from typing import NamedTuple

from forkguard._util import ranks, trusted_paths
from forkguard.records.runs import layout, liveness, names, pruning, user_directories
from forkguard.records.runs.layout import default_root as default_root
from forkguard.records.runs.layout import user_directory as user_directory


class Run(NamedTuple):
    id: str
    directory: str
    is_default: bool  # The directory is one of ours, in the user's state directory.
    joined: float = 0.0  # when this process began the run, or came to it


def inherited_id() -> str | None:
    run_id = os.environ.get("FORKGUARD_RUN", "")
    return run_id if layout.RUN_ID.fullmatch(run_id) else None


def _digest(text: str) -> str:
    from hashlib import sha256

    return sha256(os.fsencode(text)).hexdigest()[:12]


def _claim_turn(turns: str) -> int:
    """Tell apart jobs that look alike: a rank that comes a second time begins the next one."""
    try:
        for level in (os.path.dirname(turns), turns):  # The mode is for the last level only.
            os.makedirs(level, 0o700, exist_ok=True)
        turn = max((int(name) for name in os.listdir(turns) if name.isdecimal()), default=0)
        while True:
            os.makedirs(os.path.join(turns, str(turn)), 0o700, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                layout.create_empty(os.path.join(turns, str(turn), ranks.rank_label()))
                return turn
            layout.remove_tree(os.path.join(turns, str(turn - 1)))
            turn += 1
    except OSError:
        return 0


def new_id(out: str | None) -> str:
    """Return an id that every rank of one job arrives at by itself, or else a fresh one."""
    if not ranks.is_inside_launcher():
        return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
    identity = ranks.unique_job_identity()
    if identity is None:
        identity = f"{os.geteuid()} {ranks.recurring_job_identity()}"
        for home in (out or default_root(), default_root()):
            with contextlib.suppress(OSError):
                if not _make_directory(home):
                    identity += (
                        f" {_claim_turn(os.path.join(home, layout.TURNS, _digest(identity)))}"
                    )
                    break
    return f"job-{_digest(identity)}"


def locate(run_id: str, out: str | None) -> Run:
    return Run(run_id, out or os.path.join(default_root(), run_id), out is None, time.time())


def live_directory(run: Run, topic: str) -> str:
    """Return a place for files by which the ranks of a running job reach each other."""
    return os.path.join(run.directory, layout.LIVE, _digest(f"{run.id} {topic}"))


def _objection(directory: str) -> str | None:
    return trusted_paths.objection(directory, inside=(layout.LIVE, layout.TURNS))


def _share_with_group(directory: str) -> None:
    """Else the first member's private directories would lock the others out."""
    status = os.stat(directory)
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) != stat.S_IWGRP:
        return
    for path in (os.path.join(directory, name) for name in (layout.LIVE, layout.TURNS)):
        with contextlib.suppress(OSError):
            os.mkdir(path, 0o700)
            descriptor = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                os.fchown(descriptor, -1, status.st_gid)
                os.fchmod(descriptor, 0o1770)
            finally:
                os.close(descriptor)


def _make_directory(directory: str) -> str | None:
    """Return the objection, if a stranger has a say in it."""
    objection = _objection(directory)
    if not objection and not os.path.isdir(directory):
        os.makedirs(directory, 0o700, exist_ok=True)
        return _objection(directory)  # A stranger may have been quicker than we.
    if not objection:
        _share_with_group(directory)
    return objection


def away_from_strangers(run: Run) -> tuple[Run, str | None]:
    """Return the run, moved if need be, and then the line that says so."""
    try:
        objection = _make_directory(run.directory)
    except OSError:
        objection = None  # begin() will tell.
    if not objection:
        return run, None
    moved = locate(run.id, None)
    try:
        if _make_directory(moved.directory):
            raise PermissionError
        with contextlib.suppress(FileExistsError):
            layout.create_empty(
                os.path.join(moved.directory, layout.INSTEAD_OF + _digest(run.directory))
            )
    except OSError:
        from tempfile import mkdtemp

        try:
            moved = locate(run.id, mkdtemp(prefix="forkguard-"))
        except OSError:
            moved = locate(run.id, os.path.join(os.devnull, "nowhere"))
    refusal = f"cannot keep records in {run.directory}: {objection}"
    return moved, f"{refusal}. They go to {moved.directory} instead."


def moved_from(directory: str) -> str | None:
    """Return where a run went that was meant for this directory, if that is still a stranger's."""
    marker = layout.INSTEAD_OF + _digest(os.path.abspath(directory))
    candidates = default_runs() if _objection(directory) else []
    return next((run for run in candidates if os.path.exists(os.path.join(run, marker))), None)


def _job_marker(job: str, run_id: str) -> str:
    return f"{layout.JOB}{job}+{run_id}"


def _owner() -> int:
    """A launcher outlives its ranks, and is the same for all of those on a host."""
    parent = os.getppid()
    return parent if ranks.is_inside_launcher() and parent > 1 else os.getpid()


def _begin_default(run: Run) -> None:
    liveness.add_owner(run.directory, _owner())
    try:
        layout.create_empty(os.path.join(run.directory, layout.STARTED))
    except FileExistsError:  # Another rank was first, or an earlier command of this one.
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(run.directory, layout.ENDED))
    else:
        pruning.prune(run.id)


def begin(run: Run) -> str | None:
    """Make the run's directory. Return why records cannot be kept there, if so."""
    try:
        os.makedirs(run.directory, 0o700, exist_ok=True)
        if not os.access(run.directory, os.W_OK | os.X_OK):
            return "it is read-only"
        job = ranks.batch_job()
        if job:
            with contextlib.suppress(FileExistsError):
                layout.create_empty(os.path.join(run.directory, _job_marker(job, run.id)))
        if run.is_default:
            _begin_default(run)
    except OSError as error:
        return error.strerror
    return None


def leave_open(run: Run) -> None:
    """For a run whose commands are started later, by whoever has its variables."""
    if run.is_default:
        with contextlib.suppress(OSError):
            layout.create_empty(os.path.join(run.directory, layout.OPEN_ENDED))
            liveness.add_owner(run.directory, os.getsid(0))


def end(run: Run) -> None:
    """The command has ended, though what it left in the background may go on."""
    must_collect = run.id != inherited_id() and user_directories.may_exist(run.id)
    if not (run.is_default or must_collect):
        return
    with contextlib.suppress(OSError):
        records = list(names.of_run(run.directory, run.id, run.joined))
        if must_collect:
            user_directories.collect(run.directory, records)
        if run.is_default and not liveness.has_living_writer(run.directory, records):
            layout.create_empty(os.path.join(run.directory, layout.ENDED))


def default_runs() -> list[str]:
    """Return the directories of the runs that were made without --out, newest first."""

    def started(directory: str) -> tuple[float, str]:
        return layout.modified(os.path.join(directory, layout.STARTED)), directory

    root = default_root()
    directories = (os.path.join(root, run_id) for run_id in layout.default_run_ids())
    return sorted(directories, key=started, reverse=True)


def default_runs_of_job(job: str) -> list[str]:
    """Return the directories of a batch job's runs that were made without --out, newest first."""
    return [
        directory
        for directory in default_runs()
        if os.path.lexists(os.path.join(directory, _job_marker(job, os.path.basename(directory))))
    ]


def ids_of_job(directory: str, job: str) -> list[str]:
    """Return the runs that a batch job has begun in a directory, newest first."""
    prefix = _job_marker(job, "")
    try:
        markers = [name for name in os.listdir(directory) if name.startswith(prefix)]
    except OSError:
        return []
    markers.sort(key=lambda name: layout.modified(os.path.join(directory, name)), reverse=True)
    return [name[len(prefix) :] for name in markers]
