"""Ranks or torchrun's agents gave up at torch's store, as they started the job or a group."""

from __future__ import annotations

from forkguard.catalogue.terms import fix, headline, why
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.model import WATCH_THE_RANKS, Culprit, EndingRule, Tier
from forkguard.diagnosis.logs.programs import launchers
from forkguard.diagnosis.logs.signatures import GAP, RANK, Signature

# Under gloo a key ends in the awaited rank of its group. The field is set for a new group.
_KEY = Signature(
    "wait timeout after",
    r"wait timeout after \d+ms(?:, keys: \S*?(//[^/\s]+)?//cpu//\d+/(?P<ranks>\d{1,7})\b)?",
    keeps_spaces=True,
    is_witness=True,
)
_CLIENTS = Signature(
    "waiting for clients|Timed out initializing process group",
    r"""waiting for clients (?:\. (?P<detail>\d{1,7})/(\d{1,7}) clients)?
    | Timed out initializing process group in store""",
    is_witness=True,
)
_NCCL_ID = Signature(
    "setting up NCCL communicator",
    rf"""(?:\[{RANK}\])? is setting up NCCL communicator {GAP}
    got error: [^\0]{{0,40}}? [Tt]imeout""",
    is_witness=True,
)
_NO_SERVER = Signature(
    "client socket has timed out|RendezvousTimeoutError|Socket Timeout",
    r"client socket has timed out | RendezvousTimeoutError (?![(,)]) | Error: Socket Timeout",
    is_witness=True,
)

_LINES = (
    headline("{who} did not join a group in time, at torch's store", "named"),
    headline("a process could not reach torch's store in time", "unreachable"),
    headline("the job timed out at torch's store, waiting for a process that never joined"),
    why("Only {joined} joined."),
    why("The awaited key is that rank's.", "key"),
    why("The waiter is torchrun itself, so no rank had started yet.", "agents"),
    fix("start one process for each rank: in a batch script, with srun", "too-few"),
    fix(
        "check that every host was started, and reaches the same MASTER_ADDR and port", unless="key"
    ),
    fix("have every rank call init_process_group and each new_group, in the same order", "key"),
    fix("raise the timeout, if that rank is only late, as when it alone prepares data", "key"),
)


def _awaited(evidence: Evidence) -> set[int]:
    """A rank of a new group counts only if it is also the job's one silent rank."""
    keys = evidence.standing(_KEY)
    ranks = {
        rank
        for match in keys
        for rank in match.named_ranks
        if not match.fields[0] or {rank} == evidence.silent_rank
        if evidence.is_whole(match, rank)
    }
    # A rank whose number in the group is its number in the job has rank 0 in that group.
    if any(m.named_ranks == (evidence.writer(m),) for m in evidence.standing(_NCCL_ID)):
        ranks.add(0)
    return ranks - evidence.witnesses


def _blame(evidence: Evidence) -> Culprit | None:
    messages = evidence.standing(_KEY, _CLIENTS, _NCCL_ID, _NO_SERVER)
    if not messages:
        return None
    if ranks := _awaited(evidence):
        return Culprit(Tier.TIMEOUT, messages, ranks, ["key"], where=evidence.place_of(messages))
    has_no_ranks = evidence.is_torchrun and not evidence.matches.has(
        launchers.TORCHRUN_PID, *launchers.DEATHS
    )
    conditions, values = ["agents"] * (has_no_ranks and not evidence.place_of(messages)), {}
    conditions += ["unreachable"] * ("client socket" in messages[0].quote.text)
    ranks = evidence.silent_rank
    for count in [match for match in messages if match.kind is _CLIENTS and match.detail][:1]:
        joined, size = int(count.detail), int(count.fields[0])
        announced = evidence.roster.announced
        values["joined"] = f"{joined:,} of {size:,}"
        if len(announced) == joined and size == evidence.roster.stated_size:
            ranks, conditions = evidence.roster.others(announced), ["too-few"]
    return Culprit(Tier.TIMEOUT, messages, ranks, conditions, values)


RULE = EndingRule(
    "store-timeout",
    '"waiting for clients", "wait timeout after"',
    "the rank of the awaited key, or those that never started",
    (_KEY, _CLIENTS, _NCCL_ID, _NO_SERVER),
    _blame,
    _LINES,
    WATCH_THE_RANKS,
    is_problem=True,
)
