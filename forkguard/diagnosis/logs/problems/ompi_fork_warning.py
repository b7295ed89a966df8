"""Open MPI warns that a process has forked."""

from __future__ import annotations

from typing import Iterator

from forkguard.catalogue.terms import fix, no_help, why
from forkguard.diagnosis.logs.candidates import LIST_THE_FORKS, Candidate, LogProblem
from forkguard.diagnosis.logs.matches import Matches, ranks_named, total
from forkguard.diagnosis.logs.programs import labels
from forkguard.diagnosis.logs.signatures import GAP, RANK, Signature

WARNING = Signature(
    "Open MPI is currently|your job may hang|An MPI process has",
    "Open MPI is currently",
    near=r"fork\(\)",
)
_FORKING_RANK = Signature(
    "that invoked fork",
    rf"that invoked fork was {GAP} (?:MPI_COMM_WORLD rank: | \[\[\d+,\d+\],) {RANK}",
)
_SUPPRESSED = Signature(
    "warn-fork",
    r"\] (?P<detail>\d{1,7}) more process(?:es)? ha(?:s|ve) sent help [^\0]{0,60}? warn-fork",
)

_LINES = (
    why("Open MPI's openib transport warns once in each process, and the fork goes ahead."),
    why("The parent is safe with verbs fork support, which openib asks for by default."),
    why("The child may then lack the registered pages, and crash if it touches one."),
    why("Open MPI suppressed the same warning from {others} more, without their ranks."),
    fix("export OMPI_MCA_btl=^openib, if UCX or libfabric can carry the traffic"),
    fix("fork before MPI_Init, or use posix_spawn"),
    no_help("mpi_warn_on_fork=0 only hides the text"),
)


def _find(matches: Matches) -> Iterator[Candidate]:
    warnings, forkers = matches.of(WARNING), matches.of(_FORKING_RANK)
    if messages := matches.of(WARNING, _FORKING_RANK, _SUPPRESSED):
        # mpirun prints the warning for the rank, so the rank in the text goes before the label.
        named = ranks_named(forkers)
        others = sum(int(match.detail) * match.times for match in matches.of(_SUPPRESSED))
        yield Candidate(
            "ompi-fork-warning",
            messages,
            tuple(sorted(named)) or labels.writers(matches, warnings),
            max(total(warnings), total(forkers)) + others,
            is_fatal=False,
            is_error=False,
            values={"others": f"{others:,}" if others else ""},
            next_step=LIST_THE_FORKS,
        )


PROBLEM = LogProblem([WARNING, _FORKING_RANK, _SUPPRESSED], _find, _LINES)
