"""torch's watchdog gave up on an NCCL collective. Every rank that prints that was waiting."""

from __future__ import annotations

import re

from forkguard.catalogue.terms import fix, headline, no_help, why
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.model import WATCH_THE_RANKS, Culprit, EndingRule, Tier
from forkguard.diagnosis.grouping import group_by
from forkguard.diagnosis.logs.matches import Match, ranks_named
from forkguard.diagnosis.logs.signatures import RANK, Signature
from forkguard.records.calls import Call

# "[Rank R]" counts inside the group. The fields are SeqNum, OpType, NumelIn and NumelOut.
TIMEOUT = Signature(
    "Watchdog caught|operation timeout",
    rf"""(?:\[Rank {RANK}\])? Watchdog caught collective operation timeout (?:: WorkNCCL\(
    (?:SeqNum=(\d{{1,18}}),)? OpType=(\w{{1,40}}),
    (?:NumelIn=(\d{{1,18}}), NumelOut=(\d{{1,18}}),)?)?""",
    from_each_rank="Watchdog caught",
    is_witness=True,
    is_final=True,
    names_writer=True,
)
# The detail is the group. The fields are its last enqueued and its last completed work.
_COUNTERS = Signature(
    "last completed",
    rf"""\[PG (?:ID \d+ PG GUID)? (?P<detail>\d+) (?:\([\w-]*\))? Rank {RANK}\] [^\0\[]{{0,400}}?
    [Ll]ast enqueued (?:NCCL)? work: (-?\d{{1,18}}),
    last completed (?:NCCL)? work: (-?\d{{1,18}})""",
    names_writer=True,
)
_STUCK = Signature("watchdog got stuck|monitor timed out", is_witness=True, is_final=True)
_LAGGING = Signature(
    "didn't join collective|are the lagging ranks",
    r"""\[(?P<ranks>[\d,]{1,9000})\]
    (?:finished collective \#\d+, but didn't join | are the lagging ranks)""",
)
_DEFAULT_GROUP = "0"
_SIZES_MAY_DIFFER = re.compile("ALLTOALL|^GATHER|^SCATTER|COALESCED")

_LINES = (
    headline("{who} never reached an NCCL collective, which timed out", "named"),
    headline("every rank timed out in the same NCCL collective", "all-waited"),
    headline("torch's NCCL watchdog was stuck, so its monitor ended the job", "stuck"),
    headline("an NCCL collective timed out, and the log does not show for which rank"),
    why("torch's desync report names it.", "reported"),
    why("Its own counters show that it never made that call.", "behind"),
    why("It is the only rank that reports no timeout.", "silent"),
    why("The call is {call}."),
    why("No rank is missing, which points at the network or a GPU.", "all-waited"),
    fix(
        "look at what that rank did last: a slow save or load, a hung worker, fewer batches",
        "named",
    ),
    fix("run nccl-tests on the same hosts, and look for Xid errors in dmesg", "all-waited"),
    fix("if it is an all-to-all, check that the ranks' splits agree", "all-waited"),
    fix(
        "export TORCH_NCCL_DESYNC_DEBUG=1, so that torch names the rank", unless="named all-waited"
    ),
    no_help("a longer timeout, unless a rank is only slow", unless="all-waited"),
)


def _in_default_group(evidence: Evidence) -> dict[int, Match]:
    """Return each rank's first timeout. None if any may be another group's, with other numbers."""
    timeouts = evidence.standing(TIMEOUT)
    waiters = evidence.writers(timeouts)
    counters = [m for m in evidence.current(_COUNTERS) if evidence.writer(m) in waiters]
    by_rank = group_by((m for m in timeouts if m.fields[1]), evidence.writer)
    by_rank.pop(None, None)  # C++ repeats the message without a label.
    is_one_group = all(match.detail == _DEFAULT_GROUP for match in counters) and all(
        match.named_ranks in ((), (rank,)) and match.fields[:2] == own[0].fields[:2]
        for rank, own in by_rank.items()
        for match in own
        if match.fields[0] == own[0].fields[0]
    )
    return {rank: own[0] for rank, own in by_rank.items() if rank is not None and is_one_group}


def calls(evidence: Evidence) -> dict[int, Call]:
    """Sends and receives have numbers of their own, so they are left out."""
    found = {}
    for rank, match in _in_default_group(evidence).items():
        number, name, count, _ = match.fields
        if number and name not in ("SEND", "RECV"):
            size = int(count) if count and not _SIZES_MAY_DIFFER.search(name) else None
            found[rank] = Call(
                name,
                group=1,
                number=int(number),
                count=size,
                type=None if size is None else "elements",
            )
    return found


def _behind(evidence: Evidence, waits: dict[int, Call]) -> list[Match]:
    """Return the counters of ranks that have finished all their calls, and lack the awaited one."""
    awaited = min((call.number or 0 for call in waits.values()), default=0)
    return [
        match
        for match in evidence.current(_COUNTERS)
        if match.detail == _DEFAULT_GROUP
        and evidence.writer(match) not in evidence.witnesses
        and match.fields[0] == match.fields[1]
        and int(match.fields[0]) < awaited
    ]


def _blame(evidence: Evidence) -> Culprit | None:
    timeouts = evidence.standing(TIMEOUT)
    if not timeouts:
        stuck = evidence.standing(_STUCK)
        return Culprit(Tier.TIMEOUT, stuck, (), ["stuck"]) if stuck else None
    waits, (number, name, *_) = calls(evidence), timeouts[0].fields
    values = {"call": f"{name}, number {int(number):,}" if number else name}
    reports = evidence.current(_LAGGING) if _in_default_group(evidence) else []
    behind = _behind(evidence, waits)
    for reason, quoted, ranks in (
        ("reported", reports, ranks_named(reports)),
        ("behind", behind, evidence.writers(behind)),
        ("silent", [], evidence.silent_rank),
    ):
        if blamed := ranks - evidence.witnesses:
            return Culprit(Tier.TIMEOUT, [*quoted[:1], *timeouts], blamed, [reason], values)
    has_all = len(waits) == evidence.roster.stated_size and len(set(waits.values())) == 1
    return Culprit(Tier.TIMEOUT, timeouts, (), ["all-waited"] * has_all, values)


RULE = EndingRule(
    "nccl-timeout",
    '"Watchdog caught collective operation timeout"',
    "the rank that torch finds lagging, or the one silent rank",
    (TIMEOUT, _COUNTERS, _STUCK, _LAGGING),
    _blame,
    _LINES,
    WATCH_THE_RANKS,
    is_problem=True,
)
