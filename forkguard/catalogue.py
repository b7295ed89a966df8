"""Every problem that forkguard knows, with its wording and its cures.

The shim's message and the reports are both made from these tables: the build turns them into C.
So this module imports nothing of forkguard's, and a line's conditions are data and not code.
"""

from __future__ import annotations

import re
from typing import Collection, Mapping, NamedTuple

# Records store these names, so a name is never removed or given a new meaning.
CONDITIONS = {
    "undecided": "The verdict is unknown.",
    "refused": "forkguard refused the fork.",
    "aborted": "forkguard aborted the process.",
    "spawned": "forkguard started the child without a fork.",
    "skipped": "forkguard skipped the aborting handler.",
    "served": "The fork server made the worker.",
    "cured": "One of the last three holds.",
    "spawn-mode": "The mode is spawn.",
    "fix-mode": "The mode is fix.",
    "skippable": "Without the aborting handler the fork would be safe.",
    "preexec-fn": "The call has a preexec_fn, which needs a real fork.",
    "installed": "forkguard came in by install(), not by forkguard run.",
    "before-1.13": "libfabric is older than 1.13.",
    "from-1.13": "libfabric is 1.13 or newer.",
    "aborts-on-domain": "libfabric is 1.11.1 to 1.12.1, which reject verbs fork support under MPI.",
    "no-device": "No RDMA device is open in the process.",
    "devices-hidden": "The process's descriptors could not be listed.",
    "copy-on-fork": "The kernel copies pinned pages at a fork.",
    "false-alarm": "A handler aborts although no registered memory is at risk.",
    "open-mpi": "Open MPI is loaded.",
    "known-loader": "A known library brought the fabric in.",
    "known-load-line": "The Python line that loaded the fabric is known.",
    "data-loader": "A PyTorch DataLoader forks.",
    "workers": "multiprocessing forks a worker.",
    "subprocess": "subprocess or multiprocessing forks in order to exec.",
    "before-python-3.10": "The job's Python is older than 3.10.",
}

VALUES = {
    "libfabric": "libfabric 1.11.0",
    "loader": "Open MPI",
    "loaded_at": "train.py:3",
    "started_at": "train.py:4",
    "installed_at": "train.py:5",
    "devices": "uverbs0, uverbs1",
}


class Line(NamedTuple):
    """A line is shown if all of `when` hold, none of `unless` does, and every blank has a value."""

    label: str  # headline (the first that applies), why, fix, risky or no help
    text: str
    when: str = ""
    unless: str = ""


class Problem(NamedTuple):
    title: str
    lines: tuple[Line, ...]


class Advice(NamedTuple):
    headline: str
    why: tuple[str, ...]
    fixes: tuple[str, ...]
    risky: tuple[str, ...]
    no_help: tuple[str, ...]

    @property
    def all_fixes(self) -> tuple[str, ...]:
        return (*self.fixes, *(f"Risky: {cure}" for cure in self.risky))


def _origin(library: str) -> tuple[Line, ...]:
    return (
        Line("why", f"{{loader}} loaded {library} at {{loaded_at}}."),
        Line("why", f"{{loader}} loaded {library}.", unless="known-load-line"),
        Line("why", f"The job loaded {library} at {{loaded_at}}.", unless="known-loader"),
        Line("why", f"The job loaded {library} before forkguard came in at {{installed_at}}."),
    )


def _option(flag: str, value: str, effect: str, when: str, unless: str) -> tuple[Line, ...]:
    """Advise a setting in the form that fits how forkguard came in."""
    return (
        Line("fix", f"forkguard run --{flag} {value} ... {effect}", when, f"installed {unless}"),
        Line("fix", f'forkguard.install({flag}="{value}") {effect}', f"installed {when}", unless),
    )


_NOT_REDIRECTED = (
    Line(
        "why",
        "A preexec_fn needs a real fork, so the call cannot be spawned.",
        "preexec-fn",
        "cured",
    ),
    Line(
        "why",
        "Only Python's own fork + exec can be spawned, and this is a bare or a native fork.",
        "spawn-mode",
        "cured subprocess",
    ),
)

_REDIRECT = (
    *_option(
        "mode",
        "spawn",
        "starts the child without a fork",
        "subprocess",
        "skippable spawn-mode fix-mode preexec-fn",
    ),
    *_option(
        "workers", "server", "forks workers from a clean process", "workers", "skippable cured"
    ),
)

_AVOID_THE_FORK = (
    Line("fix", "num_workers=0 avoids the fork, at the cost of the workers", "data-loader"),
    Line(
        "fix",
        "Python 3.10 or newer, whose subprocess forks only for preexec_fn, user or group",
        "subprocess before-python-3.10",
    ),
    Line(
        "fix",
        "drop preexec_fn, user and group from the call: subprocess then does not fork",
        "subprocess",
        "before-python-3.10",
    ),
    Line(
        "fix",
        "drop preexec_fn: start_new_session and umask cover its usual uses",
        "preexec-fn before-python-3.10",
    ),
    Line("fix", "start the workers before the fabric starts", "workers", "data-loader"),
    Line("fix", "fork before the fabric starts, or use posix_spawn", unless="workers subprocess"),
)

_EFA_FORK_ABORT = (
    Line("headline", "spawned the child, since a fork might abort the job", "spawned undecided"),
    Line("headline", "spawned the child, since a fork would abort the job", "spawned"),
    Line("headline", "took the worker from the fork server, out of libfabric's way", "served"),
    Line(
        "headline",
        "skipped libfabric's aborting handler, since no RDMA device is open",
        "skipped no-device",
    ),
    Line(
        "headline",
        "skipped libfabric's aborting handler, since this kernel copies pinned pages",
        "skipped",
    ),
    Line("headline", "cannot tell whether this fork will abort the job", "undecided"),
    Line("headline", "refused a fork that would abort the job", "refused"),
    Line("headline", "stopping the job at a fork that would abort it", "aborted"),
    Line("headline", "this fork will abort the job"),
    Line("why", "{libfabric} has armed a handler that aborts on any fork.", unless="undecided"),
    Line("why", "{libfabric} may have a fork handler that could not be examined.", "undecided"),
    *_origin("it"),
    Line("why", "The handler was armed at {started_at}."),
    Line(
        "why",
        "No RDMA device is open in this process, so the abort is a false alarm.",
        "false-alarm no-device",
    ),
    Line(
        "why",
        "This kernel copies pinned pages at a fork, so the abort is a false alarm.",
        "false-alarm copy-on-fork",
    ),
    Line(
        "why",
        "{devices} is open and this kernel has no copy-on-fork: registered memory is at risk.",
        unless="false-alarm",
    ),
    *_NOT_REDIRECTED,
    *_option("mode", "fix", "lets the unchanged job finish", "skippable", "fix-mode cured"),
    *_REDIRECT,
    Line("fix", "export FI_EFA_FORK_SAFE=1 before the job starts", "from-1.13"),
    Line(
        "fix",
        "export OMPI_MCA_btl=^ofi,openib,uct to keep Open MPI from starting libfabric",
        "open-mpi no-device before-1.13",
    ),
    *_AVOID_THE_FORK,
    Line(
        "fix",
        "upgrade libfabric: from 1.11.2 it leaves hosts without EFA alone",
        "before-1.13 no-device",
    ),
    Line(
        "fix",
        "upgrade libfabric: 1.13 can fork safely, and 1.13.1 needs no setting on Linux 5.13+",
        "before-1.13",
        "no-device",
    ),
    Line(
        "risky",
        "RDMAV_FORK_SAFE=1 stops the abort, but on an RDMA host workers may then crash",
        unless="undecided",
    ),
    Line(
        "risky",
        "with EFA and MPI, RDMAV_FORK_SAFE=1 makes {libfabric} abort at start instead",
        "aborts-on-domain",
    ),
    Line("no help", "FI_EFA_FORK_SAFE=1 needs libfabric 1.13 or newer", "before-1.13"),
    Line(
        "no help",
        "FI_PROVIDER=tcp or ^efa, and OMPI_MCA_mtl=^ofi alone, leave the handler armed",
        "before-1.13 no-device open-mpi",
    ),
    Line(
        "no help",
        "FI_PROVIDER=tcp or ^efa leaves the handler armed",
        "before-1.13 no-device",
        "open-mpi",
    ),
    Line("no help", "mpi_warn_on_fork=0 hides another message, Open MPI's own", "open-mpi"),
    Line("no help", "setting a variable after libfabric has started", "from-1.13"),
)

_FORK_CORRUPTS_MEMORY = (
    Line("headline", "spawned the child, since a fork may endanger registered memory", "spawned"),
    Line("headline", "took the worker from the fork server, away from registered memory", "served"),
    Line("headline", "cannot tell whether this fork endangers registered memory", "undecided"),
    Line("headline", "this fork may corrupt registered memory"),
    Line("why", "{devices} is open, so this process may have memory registered for RDMA."),
    Line("why", "The open RDMA devices could not be listed from /proc/self/fd.", "devices-hidden"),
    *_origin("libibverbs"),
    *_NOT_REDIRECTED,
    *_REDIRECT,
    *_AVOID_THE_FORK,
)

PROBLEMS = {
    "efa-fork-abort": Problem("libfabric aborts the process at a fork", _EFA_FORK_ABORT),
    "fork-corrupts-memory": Problem("a fork endangers registered memory", _FORK_CORRUPTS_MEMORY),
}

PRECAUTION_NOTICE = (
    "set FI_EFA_FORK_SAFE=1, since this host has an RDMA device and its kernel has no copy-on-fork"
)

_BLANK = re.compile(r"\{(\w+)\}")


def advise(problem: str, conditions: Collection[str], values: Mapping[str, str]) -> Advice:
    """Choose and fill in the lines that fit one situation."""
    chosen = [
        line
        for line in (PROBLEMS[problem].lines if problem in PROBLEMS else ())
        if all(name in conditions for name in line.when.split())
        and not any(name in conditions for name in line.unless.split())
        and all(values.get(name) for name in _BLANK.findall(line.text))
    ]

    def labelled(label: str) -> tuple[str, ...]:
        texts = (line.text for line in chosen if line.label == label)
        return tuple(_BLANK.sub(lambda blank: values[blank[1]], text) for text in texts)

    headline = next(iter(labelled("headline")), problem)
    return Advice(
        headline, labelled("why"), labelled("fix"), labelled("risky"), labelled("no help")
    )
