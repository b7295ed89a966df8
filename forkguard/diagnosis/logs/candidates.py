"""Gathers the sightings of each problem, with what the logs prove about it."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

from forkguard.diagnosis.logs import deaths
from forkguard.diagnosis.logs.sightings import Sighting, Sightings
from forkguard.diagnosis.logs.signs import MOST_RANKS
from forkguard.diagnosis.model import Finding
from forkguard.records.sites import Frame


class Suspect(NamedTuple):
    problem: str
    signs: Sequence[Sighting]  # of the problem itself
    ranks: tuple[int, ...]
    total: int
    is_fatal: bool  # It ends or hangs a process, unless the log shows the job going on.
    is_error: bool = True
    support: Sequence[Sighting] = ()  # worth quoting too
    conditions: frozenset[str] = frozenset()
    values: tuple[tuple[str, str], ...] = ()
    where: Frame | None = None
    variant: str = ""  # A condition under which the problem's usual lines would mislead.
    worded: Finding | None = None  # a stall that the watchdogs saw


_WORDINGS = {
    "efa-1.11.0": ("1.11.0", "before-1.13 armed-at-start"),
    "efa-1.11.1": ("1.11.1 to 1.12.1", "before-1.13 aborts-on-domain"),
    "efa-1.13.0": ("1.13.0", "from-1.13 efa"),
    "efa-1.13.1": ("1.13.1 or newer", "from-1.13 from-1.13.1 efa"),
}
_CONDITION_OF_CLUE = {
    "efa": "efa",
    "open-mpi": "open-mpi",
    "ompi-warning": "open-mpi",
    "no-huge-pages": "huge-pages-off",
}


def _times(signs: Sequence[Sighting]) -> int:
    return sum(sign.times for sign in signs)


def _where(signs: Sequence[Sighting]) -> Frame | None:
    return next((sign.where for sign in signs if sign.where), None)


def _conditions(signs: Sequence[Sighting]) -> frozenset[str]:
    return frozenset(name for sign in signs for name in sign.conditions)


def _by_same_rank(candidates: Sequence[Sighting], signs: Sequence[Sighting]) -> list[Sighting]:
    writers = {sign.rank for sign in signs}
    return [other for other in candidates if other.rank in writers or None in writers]


def background(seen: Sightings) -> frozenset[str]:
    """Return the conditions that hold for the whole job."""
    conditions = {name for kind, name in _CONDITION_OF_CLUE.items() if seen.has(kind)}
    versions = [tuple(map(int, sign.detail.split("."))) for sign in seen.of("python")]
    if versions and max(versions) < (3, 10):
        conditions.add("before-python-3.10")
    return frozenset(conditions)


def _efa_aborts(seen: Sightings) -> Iterator[Suspect]:
    wordings = seen.of(*_WORDINGS)
    parts = [seen.of(kind) for kind in ("efa-abort", "efa-abort-advice", "efa-abort-stack")]
    signs = [sign for part in parts for sign in part]
    if not signs and seen.has("efa-last-words"):
        signs = wordings  # The log's start is cut off.
    if signs:
        release, implied = _WORDINGS[wordings[0].kind] if wordings else ("", "release-unknown")
        dumps = [dump for dump in _by_same_rank(seen.of("dump"), signs) if dump.detail == "Aborted"]
        yield Suspect(
            "efa-fork-abort",
            next(filter(None, parts), signs),
            deaths.blamed(seen, signs, "abort"),
            max(1, *map(_times, parts)),
            is_fatal=True,
            support=wordings[:1] + seen.of("efa-last-words")[:1],
            conditions=_conditions(dumps) | {"library-aborted", *implied.split()},
            values=(("release", release),),
            where=_where(dumps),
        )
    for variant in ("efa-domain-abort", "efa-huge-page-abort"):
        signs = seen.of(variant)
        if signs:
            ranks = deaths.blamed(seen, signs, "abort")
            yield Suspect("efa-fork-abort", signs, ranks, _times(signs), True, variant=variant)


def _child_segfaults(seen: Sightings) -> Iterator[Suspect]:
    signs = seen.of("worker-segfault")
    marks = seen.of("verbs-fork-safe", "cxi-fork-safe") or seen.of("efa-fork-safe")
    rdma = seen.of("efa", "verbs", "nccl-verbs", "ompi-warning")
    # A spawned worker inherits nothing, and a job on sockets registers nothing.
    if not signs or seen.has("spawn") or (seen.has("no-rdma") and not rdma):
        return
    stacks = _by_same_rank(seen.of("worker-traceback"), signs)
    conditions = {"worker-crashed", "workers", *_conditions(stacks)}
    if any(sign.detail or "Unexpected" in sign.quote.text for sign in signs):
        conditions.add("data-loader")
    if seen.has("cxi-fork-safe"):
        conditions.add("marked-by-cxi")
    elif seen.has("verbs-fork-safe"):
        conditions |= {"marked", "marked-by-variable"}
    elif marks:
        conditions.add("efa-fork-safe")  # A log does not show whether libfabric read it.
    if seen.has("nccl-verbs"):
        conditions.add("marked-by-nccl")
    # PyTorch tells of one death twice: in the worker, and in its parent.
    in_parent = _times([sign for sign in signs if sign.detail])
    yield Suspect(
        "child-segfault",
        signs,
        deaths.blamed(seen, signs, "exit"),
        max(in_parent, _times(signs) - in_parent),
        is_fatal=True,
        support=marks[:1] + rdma[:1],
        conditions=frozenset(conditions),
        where=_where(stacks),
        variant="" if marks or rdma else "no-sign-of-rdma",
    )


def _failed_forks(seen: Sightings) -> Iterator[Suspect]:
    signs = seen.of("fork-enomem")
    if signs:
        yield Suspect(
            "fork-enomem",
            signs,
            deaths.blamed(seen, signs, "exit"),
            _times(signs),
            is_fatal=True,
            support=seen.of("efa")[:1],
            conditions=_conditions(signs),
            where=_where(signs),
        )


def _ompi_warnings(seen: Sightings) -> Iterator[Suspect]:
    warnings, places = seen.of("ompi-warning"), seen.of("ompi-warning-rank")
    more = seen.of("ompi-warning-more")
    if warnings or places or more:
        # mpirun prints the text for the rank, so the text knows better than the prefix.
        named = {rank for place in places for rank in place.named}
        others = sum(int(sign.detail) * sign.times for sign in more)
        yield Suspect(
            "ompi-fork-warning",
            warnings + places + more,
            tuple(sorted(named)) or deaths.writers(seen, warnings),
            max(_times(warnings), _times(places)) + others,
            is_fatal=False,
            is_error=False,
            values=(("others", f"{others:,}" if others else ""),),
        )


def _world_size(seen: Sightings, highest_listed: int) -> int | None:
    sizes = [int(sign.detail) for sign in seen.of("world-size")]
    return next((size for size in sizes if highest_listed < size <= MOST_RANKS), None)


def _stalls(seen: Sightings) -> Iterator[Suspect]:
    lists, warnings = seen.of("stall-missing", "stall-ready"), seen.of("stall-warning")
    shutdown = seen.of("stall-shutdown")
    if not (lists or warnings or shutdown):
        return
    conditions = {"shut-down"} if shutdown else set()
    # Earlier warnings may be of stalls that cleared. The last one names who is still missing.
    last = sorted(lists, key=lambda sign: sign.last_line)[-1:]
    ranks: tuple[int, ...] = ()
    for report in last:
        size = _world_size(seen, int(report.detail))
        ranks = report.named
        if report.kind == "stall-ready":
            conditions.add("ready-list" if size else "ready-list-without-size")
            everyone = range(size or int(report.detail) + 1)
            ranks = tuple(sorted(set(everyone) - set(report.named)))
        if size and len(ranks) == size > 1:
            conditions.add("all-missing")
    entries = [entry for entry in seen.of("stall-entry") if entry.named == ranks]
    yield Suspect(
        "stall",
        warnings[:1] + last + shutdown,
        ranks,
        max(_times(warnings), _times(lists), 1),
        is_fatal=True,
        support=entries,
        conditions=frozenset(conditions),
    )


def _restarts_before(seen: Sightings, failures: Sequence[Sighting]) -> list[Sighting]:
    """Return what shows that a rank which failed in MPI_Init had replaced itself."""
    failed = deaths.writers(seen, failures)
    hints = seen.of("exec") + [sign for sign in seen.of("restart") if sign.rank in failed]
    if seen.has("init-again"):
        aborted = {sign.detail for sign in seen.of("init-abort")}
        hints += seen.of("restart") or [pid for pid in seen.of("pid") if pid.detail in aborted]
    first = failures[0].quote
    return [
        hint for hint in hints if hint.quote.file != first.file or hint.quote.line <= first.line
    ]


def _failed_starts(seen: Sightings) -> Iterator[Suspect]:
    signs = seen.of("init-failed")
    if not signs:
        return
    ranks = deaths.blamed(seen, signs, "exit")
    workers = _by_same_rank(seen.of("worker-exit", "spawn"), signs)
    stacks = _by_same_rank(seen.of("worker-traceback"), signs)
    restarts = [] if seen.has("worker-exit") else _restarts_before(seen, signs)
    if restarts and not (workers and restarts[0].kind != "exec"):
        condition = "after-exec"
        yield Suspect(
            "exec-after-mpi-init",
            restarts,
            ranks,
            max(1, len(ranks)),
            True,
            conditions=frozenset({"failed-again"}),
        )
    elif workers:
        condition = "in-worker"
    else:
        condition = "started-twice" if seen.has("init-again") else "cause-unknown"
    is_loader = any("DataLoader" in sign.quote.text for sign in workers)
    yield Suspect(
        "mpi-init-failed",
        signs,
        ranks,
        max(1, len(ranks), _times(seen.of("init-abort"))),
        is_fatal=True,
        support=seen.of("init-again")[:1] + seen.of("init-abort")[:1] + workers[:1],
        conditions=frozenset({condition, *["data-loader"] * is_loader}),
        where=_where(stacks),
    )


def _silent_restarts(seen: Sightings) -> Iterator[Suspect]:
    """An exec in one rank hangs the job with no message, so the sign is that nothing follows."""
    if seen.has("init-failed") or not seen.has("mpi", "open-mpi"):
        return
    activity = ("progress", "finish", "exception", "death")
    signs = [sign for sign in seen.of("exec")[-64:] if not seen.after(sign, *activity)]
    was_ended = seen.has("stopped", "cancelled", "stall-warning")
    if signs and (was_ended or seen.is_near_the_end(signs[-1])):
        yield Suspect(
            "exec-after-mpi-init",
            signs,
            deaths.writers(seen, signs),
            _times(signs),
            is_fatal=was_ended,
            is_error=was_ended,
            conditions=frozenset({"went-silent"}),
        )


def _lost_peers(seen: Sightings) -> Iterator[Suspect]:
    signs = seen.of("peer-lost")
    if signs:
        named = {rank for sign in signs for rank in sign.named} - set(deaths.writers(seen, signs))
        yield Suspect("mpi-peer-lost", signs, tuple(sorted(named)), _times(signs), is_fatal=False)


def _own(seen: Sightings) -> Iterator[Suspect]:
    groups: dict[object, list[Sighting]] = {}
    told = seen.of("own")
    # The summary repeats the messages, but may be all that was kept.
    problems = {sign.detail for sign in told}
    for sign in told + [sign for sign in seen.of("own-summary") if sign.detail not in problems]:
        outcome = sign.conditions & {"cured", "undecided", "refused", "aborted", "crashed"}
        groups.setdefault((sign.detail, sign.where, outcome), []).append(sign)
    for signs in groups.values():
        problem, conditions = signs[0].detail, _conditions(signs)
        if "readmits-all" in conditions:  # Only the summary knows what the other ranks did.
            conditions |= _conditions(seen.of("own-summary")) & {"every-rank"}
        is_error = not conditions & {"cured", "undecided", "every-rank"}
        refusals = _by_same_rank(seen.of("refusal"), signs) or [
            sign for sign in seen.of("refusal") if sign.rank is None
        ]
        if "refused" in conditions:
            is_fatal = bool(refusals)  # Else the job caught the error.
        else:
            ends_by_itself = problem in ("efa-fork-abort", "fork-enomem", "exec-after-mpi-init")
            ends_by_itself &= "assumed" not in conditions  # It would only on the cluster.
            is_fatal = is_error and (ends_by_itself or bool(conditions & {"aborted", "crashed"}))
        yield Suspect(
            problem,
            signs,
            tuple(sorted({rank for sign in signs for rank in sign.named})),
            _times(signs),
            is_fatal,
            is_error,
            support=refusals[:1] if "refused" in conditions else (),
            conditions=conditions | {"guarded"},
            values=signs[0].values,
            where=signs[0].where,
        )


def _joined(own: list[Suspect], other: Suspect) -> list[Suspect]:
    """Fold a library's message into ours about the same event, which knows more."""
    for index, ours in enumerate(own):
        is_alike = ours.problem == other.problem and "cured" not in ours.conditions
        if is_alike and "refused" not in ours.conditions and not other.variant.startswith("efa"):
            elsewhere = {rank for suspect in own for rank in suspect.ranks}
            joined = ours._replace(
                ranks=tuple(sorted({*ours.ranks, *set(other.ranks) - elsewhere})),
                is_fatal=True,
                is_error=True,
                signs=[*ours.signs, *other.signs],
                conditions=ours.conditions - {"undecided"} | other.conditions & {"worker-crashed"},
            )
            return [*own[:index], joined, *own[index + 1 :]]
    return [*own, other]


_GATHERERS = (
    _efa_aborts,
    _failed_forks,
    _child_segfaults,
    _failed_starts,
    _silent_restarts,
    _stalls,
    _lost_peers,
    _ompi_warnings,
)


def gather(seen: Sightings) -> list[Suspect]:
    suspects = list(_own(seen))
    for gatherer in _GATHERERS:
        for suspect in gatherer(seen):
            suspects = _joined(suspects, suspect)
    return suspects
