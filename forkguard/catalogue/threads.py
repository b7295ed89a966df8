"""Children that use a runtime which their parent had started. runtimes/ has each one's lines."""

from __future__ import annotations

from typing import Callable, Iterable, Iterator

from forkguard.catalogue.runtimes import RUNTIMES, cuda
from forkguard.catalogue.runtimes.model import NOT_COPIED, STARTED, Runtime
from forkguard.catalogue.terms import Line, Problem, fix, headline, why

MAY_HANG, DEADLOCK, CUDA = "child-may-hang", "fork-deadlock", "cuda-after-fork"


def _of_each(lines_of: Callable[[Runtime], Iterable[Line]]) -> Iterator[Line]:
    for runtime in RUNTIMES:
        if not runtime.survives:
            yield from (line._replace(runtime=runtime.name) for line in lines_of(runtime))


def _spawn(how: str, when: str, unless: str = "") -> tuple[Line, ...]:
    return (
        fix(f"{how}, or forkguard run --workers server", when, f"installed {unless}"),
        fix(f'{how}, or forkguard.install(workers="server")', f"installed {when}", unless),
    )


_CONTEXT = 'multiprocessing.get_context("spawn")'
_SPAWN = (
    *_spawn('DataLoader(..., multiprocessing_context="spawn")', "data-loader"),
    *_spawn(f"ProcessPoolExecutor(..., mp_context={_CONTEXT})", "process-pool", "data-loader"),
    *_spawn(f"start the workers from {_CONTEXT}", "workers", "data-loader process-pool"),
    fix("drop preexec_fn from the call", "subprocess"),
    fix(
        "spawn the child as a new program, with subprocess or posix_spawn, or fork earlier",
        unless="workers subprocess",
    ),
)

# A runtime without an entry has the condition "undecided".
MAY_HANG_LINES = (
    *_of_each(lambda runtime: [why(runtime.warning)]),
    why(f"{STARTED} The child must not use {{runtime}}.", "undecided"),
)

_DEADLOCK_LINES = (
    headline("gave a forked child its own {runtime} threads, so that it does not hang", "cured"),
    headline(
        "ended a forked child that would wait for threads that only its parent has", "refused"
    ),
    headline(
        "ended a forked child that would wait for threads that only its parent has", "aborted"
    ),
    headline(
        "a forked child probably waits for threads of {runtime} that only its parent has",
        "undecided",
    ),
    headline("a forked child waits for threads that only its parent has"),
    *_of_each(lambda runtime: runtime.why),
    *_of_each(lambda runtime: runtime.first_fixes),
    *_of_each(lambda runtime: _SPAWN if runtime.does_spawn_help else ()),
    *(line._replace(when=f"{line.when} undecided") for line in (*NOT_COPIED, *_SPAWN)),
    *_of_each(lambda runtime: runtime.last_fixes),
)

_CUDA_TITLE = "a forked child used CUDA, which its parent had started"
_CUDA_LINES = (headline(_CUDA_TITLE), *cuda.RUNTIME.why, *_SPAWN, *cuda.RUNTIME.last_fixes)

PROBLEMS = {
    DEADLOCK: Problem(
        "a forked child waits for threads that only its parent has",
        "a DataLoader, a pool or a child process that hangs and uses no CPU",
        "A fork copies only the thread that calls it. A child that hands work to any other, or "
        "takes a lock that one held, [waits for ever](../threads.md).",
        _DEADLOCK_LINES,
    ),
    CUDA: Problem(
        _CUDA_TITLE,
        '"Cannot re-initialize CUDA in forked subprocess"',
        "torch's error omits the line that [started CUDA](../threads.md#cuda), which is often "
        "inside an import.",
        _CUDA_LINES,
    ),
}
