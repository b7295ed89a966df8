"""Run ids, and the directories that hold a run's records."""

from __future__ import annotations

import contextlib
import os
import time
from typing import TYPE_CHECKING, NamedTuple

from forkguard._util import ranks
from forkguard._util.files import list_directory
from forkguard._util.text import digest
from forkguard.records.runs import directories, layout, liveness, names, pruning, user_directories
from forkguard.records.runs.layout import default_root as default_root
from forkguard.records.runs.layout import user_directory as user_directory

if TYPE_CHECKING:
    from forkguard.records.runs.retention import Limits

# From `env --per-job`, in place of a run's id. Each batch job adds its own id to it.
SESSION = "FORKGUARD_SESSION"


class Run(NamedTuple):
    id: str
    directory: str
    is_default: bool  # The directory is under default_root(), and not from --out.
    joined: float = 0.0  # When this process began or joined the run.


def inherited_id() -> str | None:
    """csrc/base/settings.c has the same rule."""
    run_id, session = os.environ.get("FORKGUARD_RUN", ""), os.environ.get(SESSION)
    if session and not run_id:
        job = ranks.batch_job()
        run_id = f"{session}-{names.in_name(job)[-40:]}" if job else session
    return run_id if layout.RUN_ID.fullmatch(run_id) else None


def is_in_login_session() -> bool:
    """Whether the inherited run is only that of a shell which has loaded the module."""
    return SESSION in os.environ and not (os.environ.get("FORKGUARD_RUN") or ranks.batch_job())


def _claim_turn(turns: str) -> int:
    """Number the successive jobs that have one identity. Return this job's number.

    Each rank creates a file for itself in the newest number's directory. If that file exists, the
    rank has been here in an earlier job, so it moves on to the next number.
    """
    try:
        for level in (os.path.dirname(turns), turns):  # makedirs sets only the last one's mode.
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
    """Return a random id, or in a rank, one that all ranks of the job compute independently."""
    if not ranks.is_inside_launcher():
        return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
    identity = ranks.unique_job_identity()
    if identity is None:
        identity = f"{os.geteuid()} {ranks.recurring_job_identity()}"
        for home in (out or default_root(), default_root()):
            with contextlib.suppress(OSError):
                if not directories.make(home):
                    turns = os.path.join(home, layout.TURNS, digest(identity))
                    identity += f" {_claim_turn(turns)}"
                    break
    return f"job-{digest(identity)}"


def locate(run_id: str, out: str | None) -> Run:
    return Run(run_id, out or os.path.join(default_root(), run_id), out is None, time.time())


def live_directory(run: Run, topic: str) -> str:
    """Return a directory through which the ranks of a running job exchange files."""
    return os.path.join(run.directory, layout.LIVE, digest(f"{run.id} {topic}"))


def place(
    run_id: str | None, out: str | None, pattern: str | None, *, or_unwritable: bool = False
) -> tuple[Run, str | None]:
    """Return this run or a new one. If another user controls `out`, it moves, with a warning."""
    directories.make_shared_levels(pattern)
    run = locate(run_id or new_id(out), out)
    try:
        reason = directories.make(run.directory)
        if or_unwritable and not (reason or os.access(run.directory, os.W_OK | os.X_OK)):
            reason = "it is read-only"
    except OSError as error:
        reason = error.strerror if or_unwritable else None  # Otherwise begin() reports it.
    if not reason:
        return run, None
    moved = locate(run.id, None)
    try:
        if directories.make(moved.directory):
            raise PermissionError
        layout.touch(os.path.join(moved.directory, layout.INSTEAD_OF + digest(run.directory)))
    except OSError:
        from tempfile import mkdtemp

        try:
            moved = locate(run.id, mkdtemp(prefix="forkguard-"))
        except OSError:
            moved = locate(run.id, os.path.join(os.devnull, "nowhere"))
    problem = f"cannot keep records in {run.directory}: {reason}"
    return moved, f"{problem}. They go to {moved.directory} instead."


def moved_from(directory: str) -> str | None:
    """If this directory is still untrusted, return where the run that refused it went."""
    marker = layout.INSTEAD_OF + digest(os.path.abspath(directory))
    candidates = default_runs() if directories.untrusted_reason(directory) else []
    return next((run for run in candidates if os.path.exists(os.path.join(run, marker))), None)


def _job_marker(job: str, run_id: str) -> str:
    return f"{layout.JOB}{job}+{run_id}"


def _owner_pid() -> int:
    """Return the pid whose exit ends the run. For a rank that is its launcher, which exits last."""
    parent = os.getppid()
    return parent if ranks.is_inside_launcher() and parent > 1 else os.getpid()


def _begin_default(run: Run, has_limits: bool) -> None:
    liveness.add_owner(run.directory, _owner_pid())
    try:
        layout.create_empty(os.path.join(run.directory, layout.STARTED))
    except FileExistsError:  # Another rank, or an earlier command of this rank, began the run.
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(run.directory, layout.ENDED))
    else:
        pruning.prune(run.id, has_limits=has_limits)


def begin(run: Run, limits: Limits | None = None) -> str | None:
    """Make the run's directory. Return why records cannot be kept there, if so."""
    limits = limits if limits and (limits.keep_days or limits.keep_size) else None
    try:
        os.makedirs(run.directory, 0o700, exist_ok=True)
        if not os.access(run.directory, os.W_OK | os.X_OK):
            return "it is read-only"
        for job in ranks.batch_job_names():
            layout.touch(os.path.join(run.directory, _job_marker(job, run.id)))
        if run.is_default:
            _begin_default(run, has_limits=bool(limits and not limits.out_pattern))
    except OSError as error:
        return error.strerror
    if limits and not ranks.rank_and_size()[0]:
        from forkguard.records.runs import retention

        retention.apply(limits, spared=run.id)
    return None


def leave_open(run: Run) -> None:
    """Keep the run from being pruned: any process with its variables may add to it later."""
    if run.is_default:
        with contextlib.suppress(OSError):
            layout.create_empty(os.path.join(run.directory, layout.OPEN_ENDED))
            liveness.add_owner(run.directory, os.getsid(0))


def end(run: Run) -> None:
    """Call this when the command has exited. Its background processes may still be running."""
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


def ids_of_job(directory: str, job: str) -> list[str]:
    """Return the runs that a batch job has begun in a directory, newest first."""
    prefix = _job_marker(job, "")
    markers = [name for name in list_directory(directory) if name.startswith(prefix)]
    markers.sort(key=lambda name: layout.modified(os.path.join(directory, name)), reverse=True)
    return [name[len(prefix) :] for name in markers]
