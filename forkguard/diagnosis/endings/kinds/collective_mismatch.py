"""Ranks made different calls at one place in a group's sequence, as torch reports them."""

from __future__ import annotations

import math
import re

from forkguard.catalogue.terms import fix, headline, no_help, why
from forkguard.diagnosis.endings.comparison import difference
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.kinds import nccl_timeout
from forkguard.diagnosis.endings.model import WATCH_THE_RANKS, Culprit, EndingRule, Tier
from forkguard.diagnosis.logs.matches import Match
from forkguard.diagnosis.logs.signatures import RANK, Signature
from forkguard.records.calls import Call

# Printed under TORCH_DISTRIBUTED_DEBUG=DETAIL. The first fingerprint is the writer's own.
_FINGERPRINT = Signature(
    "Detected mismatch between",
    rf"""Detected mismatch between collectives on ranks\.
    (?:Rank {RANK} is running (?:inconsistent)?
    collective: CollectiveFingerPrint \( (?:SequenceNumber=(\d{{1,18}}),?)? OpType=(\w{{1,40}})
    (?:\) | ,TensorShape=\[([\d,]{{0,200}})\], TensorDtypes=(\w{{1,40}})[,)]))?""",
    is_witness=True,
    names_writer=True,
)
# DDP's own check. The fields are the writer's number of parameters, and another rank and its.
_PARAMETERS = Signature(
    "DDP expects same model",
    rf"""DDP expects same model across all ranks
    (?:, but Rank {RANK} has (\d{{1,9}}) params,
    while rank (\d{{1,7}}) has inconsistent (\d{{1,9}}) p)?""",
    is_witness=True,
)
_SIZES = Signature("op.preamble.length|appears not to match sizes", is_witness=True)

_LINES = (
    headline("{who} made a different collective call than the others", "named"),
    headline("ranks made different calls at one collective"),
    why("At the same place in the sequence: {sides}."),
    why("No call has a majority of the job, so no rank is named.", unless="named"),
    fix("look for a collective under a condition, such as a save or a metric on one rank alone"),
    fix("give every rank tensors of one shape and type, and the same number of batches"),
    no_help("a longer timeout: these calls can never match"),
)


def _calls(match: Match) -> dict[int, Call]:
    if match.kind is _PARAMETERS:
        own, other, theirs = map(int, match.fields)
        counts = {other: theirs, match.named_ranks[0]: own}
        return {
            r: Call("DDP's check", group=1, count=n, type="parameters") for r, n in counts.items()
        }
    number, name, shape, dtype = match.fields
    count = math.prod(map(int, re.findall(r"\d+", shape))) if dtype else None
    call = Call(
        name.lower(), group=1, number=int(number or 0), count=count, type=dtype.lower() or None
    )
    return {match.named_ranks[0]: call}


def _blame(evidence: Evidence) -> Culprit | None:
    reports = evidence.standing(_FINGERPRINT, _PARAMETERS, _SIZES)
    # These count ranks inside a group, which is the job's only if the labels agree.
    whole = (match for match in reports if match.named_ranks == (evidence.writer(match),))
    calls = {rank: call for match in whole for rank, call in _calls(match).items()}
    found = difference(calls or nccl_timeout.calls(evidence), evidence.roster.size)
    if not (found or reports):
        return None
    ranks, sides = found or (set(), "")
    messages = reports or evidence.standing(nccl_timeout.TIMEOUT)
    odd = [match for match in messages if evidence.writer(match) in ranks]
    quoted = [*odd[:1], *(match for match in messages if evidence.writer(match) not in ranks)]
    return Culprit(
        Tier.ORIGIN, quoted, ranks, values={"sides": sides}, where=evidence.place_of(odd)
    )


RULE = EndingRule(
    "collective-mismatch",
    '"Detected mismatch between collectives", or NCCL timeouts that differ',
    "the ranks that differ from most of the job",
    (_FINGERPRINT, _PARAMETERS, _SIZES),
    _blame,
    _LINES,
    WATCH_THE_RANKS,
    is_problem=True,
)
