"""Finds calls that disagree and do not hang. Their results are wrong, or a rank is aborted."""

from __future__ import annotations

import re
from typing import Iterator

from forkguard._util.text import ranks_phrase
from forkguard.catalogue import Advice, calls
from forkguard.catalogue.stall import CAUSES
from forkguard.diagnosis.calls import causes, wording
from forkguard.diagnosis.calls.divergence import Divergence, Table
from forkguard.diagnosis.calls.groups import Groups
from forkguard.diagnosis.calls.launches import Launch
from forkguard.diagnosis.grouping import group_by
from forkguard.diagnosis.model import Finding

_NONBLOCKING = re.compile("MPI_(I(?!nit|ntercomm)|Comm_idup|File_i)")


def _add_implied_calls(table: Table, groups: Groups) -> None:
    """One rank's first use of a type at a line may be long out of the others' logs. If they have
    passed that call, and have used only one other type there, then that is what they passed."""
    logs = groups.logs
    alike = group_by((r for r in logs if logs[r].has_all_firsts), lambda r: id(logs[r].firsts))
    firsts = {call for log in logs.values() for call in log.firsts if call.type and call.where}
    for ranks in alike.values():
        own = group_by(logs[ranks[0]].firsts, lambda call: (call.group, call.name))
        for first in firsts:
            same, number = own.get((first.group, first.name), []), first.number or 0
            usual = [call for call in same if call.where == first.where]
            if len(usual) != 1 or (usual[0].number or 0) >= number:
                continue
            if all(call.type and call.type != first.type for call in same):
                passed = (r for r in ranks if groups.entered(first.group, r) >= number)
                unlisted = [r for r in passed if not table.call_of(r, first.group, number)]
                if unlisted:
                    table.add(usual[0]._replace(number=number, count=None), unlisted)


def _are_numbered_alike(found: Divergence, launch: Launch, groups: Groups) -> bool:
    """Ranks that finished have made the same number of calls, unless we began to count later on
    some. Then equal numbers are not the same call."""
    ranks = (rank for side in found.sides for rank in side.ranks if rank in launch.finished)
    return len({groups.entered(found.group, rank) for rank in ranks} - {0}) < 2


def _were_matched_apart(found: Divergence) -> bool:
    """MPI never matches a nonblocking collective with a blocking one, so no data got mixed up."""
    return len({bool(_NONBLOCKING.match(side.call.name)) for side in found.sides}) > 1


def _finding(found: Divergence, table: Table, groups: Groups) -> Finding:
    sides = causes.blamed_sides(found, table)
    ranks, call = tuple(sorted(rank for side in sides for rank in side.ranks)), sides[0].call
    cause = CAUSES[causes.cause_of(sides[0], found, table)]
    title = calls.MISMATCH_TITLES[found.aspect].format(ranks=ranks_phrase(ranks))
    why = (*wording.of_divergence(found, groups), calls.MISMATCH_RESULT)
    advice = Advice(title, why, cause.fixes_for(wording.library_of(call, groups)), (), ())
    return Finding(
        calls.MISMATCH,
        "error",
        title,
        advice,
        ranks,
        where=call.where,
        line=call.source,
        comparison=table.around(found),
    )


def findings(launch: Launch) -> Iterator[Finding]:
    groups, table = Groups(launch.logs, launch.world_size), Table(launch.logs)
    _add_implied_calls(table, groups)
    for found in table.first_divergences().values():
        if _are_numbered_alike(found, launch, groups) and not _were_matched_apart(found):
            yield _finding(found, table, groups)
