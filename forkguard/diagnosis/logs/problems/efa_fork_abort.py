"""libfabric's EFA provider aborts the process at a fork, or at its start."""

from __future__ import annotations

from typing import Iterator

from forkguard.catalogue.terms import fix, headline, no_help, why
from forkguard.diagnosis.logs.candidates import CHECK_THE_HOST, Candidate, LogProblem
from forkguard.diagnosis.logs.matches import (
    Matches,
    conditions_of,
    first_place,
    from_same_rank,
    total,
)
from forkguard.diagnosis.logs.programs import environment, labels, outcome, tracebacks
from forkguard.diagnosis.logs.signatures import GAP, Signature

_ID = "efa-fork-abort"
# Any one part of the message shows the abort, since a log may hold only some of it.
_PARTS = (
    Signature("EFA provider is operating"),
    Signature("provider to work safely", "EFA provider to work safely when fork"),
    Signature(
        "__libc_fork|(fork+0x",
        rf"abort\+0x {GAP} lib(?:fabric|efa-fi)\.so [^\0]{{0,300}}? (?:__libc_fork|\(fork\+)",
    ),
)
_LAST_LINE = Signature("Your job will now abort")
# libfabric's wording shows its release, and so which of the catalogue's conditions hold.
_RELEASES = {
    Signature(phrase, near="FORK_SAFE|EFA"): (release, conditions.split())
    for phrase, release, conditions in (
        ("is called, you will need", "1.11.0", "before-1.13 armed-at-start"),
        ("application must handle memory", "1.11.1 to 1.12.1", "before-1.13 aborts-on-domain"),
        ("is called please set", "1.13.0", "from-1.13 efa"),
        ("Linux Kernel 5.13+", "1.13.1 or newer", "from-1.13 from-1.13.1 efa"),
    )
}
_ABORTS_AT_START = {
    "efa-domain-abort": Signature(
        "handled by the provider|fork support is not supported",
        "handled by the provider",
        near="FORK_SAFE|ibv_fork_init|[Ff]ork support",
    ),
    "efa-huge-page-abort": Signature("huge page is incompatible", near="EFA|[Ff]ork"),
}
# After these warnings libfabric does not abort, but runs without EFA.
_NOTES = {
    Signature("ibv_fork_init failed", near="efa|EFA"): (
        "EFA could not turn fork support on, because memory was registered already. "
        "Export FI_EFA_FORK_SAFE=1 before the job starts."
    ),
    Signature("support and huge pages", near="efa|EFA"): (
        "EFA rejects RDMAV_HUGEPAGES_SAFE together with fork support: unset it."
    ),
}

_LINES = (
    headline("libfabric aborted at start: verbs fork support is on", "efa-domain-abort"),
    headline("libfabric aborted at start: huge pages with fork support", "efa-huge-page-abort"),
    headline("libfabric aborted the process at a fork", "library-aborted"),
    why("libfabric's EFA provider aborts a process that forks.", "library-aborted"),
    why("The wording is that of libfabric {release}."),
    why("The log has too little of the message to identify the release.", "release-unknown"),
    why("That release aborts even on a host with no EFA device.", "armed-at-start", "efa"),
    why(
        "No fork is needed: libfabric 1.11.1 to 1.12.1 reject verbs fork support under MPI.",
        "efa-domain-abort",
    ),
    why(
        "No fork is needed: libfabric 1.19 or newer rejects FI_EFA_USE_HUGE_PAGE=1 beside a "
        "fork-safe variable, unless the kernel has copy-on-fork.",
        "efa-huge-page-abort",
    ),
    fix(
        "forkguard run --mode fix ... lets the job finish where nothing is at risk",
        "library-aborted",
        "from-1.13",
    ),
    fix(
        "if the hosts have no EFA, export OMPI_MCA_btl=^ofi,openib,uct",
        "armed-at-start open-mpi",
        "efa",
    ),
    fix("on libfabric 1.13 or newer, export FI_EFA_FORK_SAFE=1", "release-unknown"),
    fix("Linux 5.13 or newer with rdma-core 35 or newer needs no setting", "from-1.13.1"),
    fix(
        "unset RDMAV_FORK_SAFE and IBV_FORK_SAFE, and export OMPI_MCA_btl=^openib",
        "efa-domain-abort",
    ),
    fix(
        "upgrade libfabric to 1.13 or newer: the only fix with rdma-core 51 and copy-on-fork",
        "efa-domain-abort",
    ),
    fix("export FI_EFA_USE_HUGE_PAGE=0", "efa-huge-page-abort"),
    no_help("FI_PROVIDER=tcp or ^efa leaves the handler armed", "armed-at-start"),
    no_help("avoiding forks: this abort comes before any", "efa-domain-abort"),
    no_help("avoiding forks: this abort comes before any", "efa-huge-page-abort"),
)


def _find(matches: Matches) -> Iterator[Candidate]:
    wordings = [(match, *_RELEASES[kind]) for kind in _RELEASES for match in matches.of(kind)]
    parts = [matches.of(kind) for kind in _PARTS]
    aborts = matches.of(*_PARTS)
    if not aborts and matches.has(_LAST_LINE):
        aborts = matches.of(*_RELEASES)  # The start of the message is cut off.
    if aborts:
        release, implied = wordings[0][1:] if wordings else ("", ["release-unknown"])
        dumps = from_same_rank(matches.of(tracebacks.FATAL_DUMP), aborts)
        dumps = [dump for dump in dumps if dump.detail == "Aborted"]
        conditions = environment.conditions(matches) | conditions_of(dumps)
        yield Candidate(
            _ID,
            next(filter(None, parts), aborts),
            labels.failed_ranks(matches, aborts, "abort"),
            max(1, *map(total, parts)),
            also_quoted=matches.of(*_RELEASES)[:1] + matches.of(_LAST_LINE)[:1],
            conditions=conditions | {"library-aborted", *implied},
            values={"release": release},
            where=first_place(dumps),
        )
    for variant, kind in _ABORTS_AT_START.items():
        if aborts := matches.of(kind):
            ranks = labels.failed_ranks(matches, aborts, "abort")
            yield Candidate(
                _ID,
                aborts,
                ranks,
                total(aborts),
                conditions=frozenset({"without-fork"}),
                next_step=CHECK_THE_HOST,
                variant=variant,
            )


def _was_survived(matches: Matches, candidate: Candidate) -> bool:
    """An aborted rank cannot continue, so its later progress lines are only buffered output."""
    ranks = candidate.ranks if "refused" in candidate.conditions else ()
    return outcome.job_continued(matches, candidate.matches, ranks)


PROBLEM = LogProblem(
    (*_PARTS, _LAST_LINE, *_RELEASES, *_ABORTS_AT_START.values(), *_NOTES),
    _find,
    _LINES,
    _was_survived,
    is_fatal_when_announced=True,
    notes=_NOTES,
)
