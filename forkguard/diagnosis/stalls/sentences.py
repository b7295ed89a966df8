"""Fills in the catalogue's sentences about the ranks of a stall."""

from __future__ import annotations

import re
from typing import Iterator

from forkguard._util.text import duration, ranks_phrase, signal_name
from forkguard.catalogue import stall as catalogue
from forkguard.diagnosis.calls import wording
from forkguard.diagnosis.calls.groups import Groups
from forkguard.diagnosis.stalls import stacks
from forkguard.diagnosis.stalls.states import MissingRanks
from forkguard.records.dumps import Dump


def inflect(text: str, count: int) -> str:
    """Choose the singular or the plural in each "[is|are]"."""
    return re.sub(r"\[(.*?)\|(.*?)\]", r"\1" if count == 1 else r"\2", text)


def fill(text: str, count: int, values: dict[str, str]) -> str:
    filled = inflect(text, count).format(**values)
    is_a_name = text == catalogue.DETAILS["deadlock"] or not filled.startswith(("rank", "worker"))
    return filled if is_a_name else filled[0].upper() + filled[1:]


def placeholders(entry: MissingRanks, dump: Dump | None, groups: Groups | None) -> dict[str, str]:
    groups, child, death = groups or Groups({}, 0), entry.child, entry.death
    values = {
        "ranks": ranks_phrase(entry.ranks),
        "at": wording.at(entry.where),
        "doing": stacks.doing(dump.main) if dump and dump.main else "blocked",
        "call": wording.describe(entry.call, groups, ranks=len(entry.ranks)) if entry.call else "",
        "group": wording.group_name(entry.call, groups) if entry.call else "",
        "last_call": wording.describe(entry.last_call, groups) if entry.last_call else "",
        "quiet": duration(dump.quiet) if dump else "",
        "status": str(entry.status),
        "problem": entry.fork.problem or "" if entry.fork else "",
        "exception": entry.exception or "",
    }
    if dump and dump.waiting and entry.call and dump.waiting.where != entry.where:
        values["now"] = wording.describe(dump.waiting, groups, ranks=len(entry.ranks))
    if entry.sent:
        sender, call = entry.sent
        is_elsewhere = entry.call and call.group != entry.call.group
        group = f", on {wording.group_name(call, groups)}" if is_elsewhere else ""
        values["sent"] = f"rank {sender}'s {wording.describe(call, groups)}{group}"
    if child:
        values["child"] = f"worker {child.pid}" if child.is_forked else f"{child.name} {child.pid}"
        values["child_at"] = wording.at(child.threads[0].where)
        values["child_doing"] = stacks.doing(child.threads[0])
        values["forked_at"] = child.forked_at or ""
        values["deadlock"] = " ".join(child.deadlock.why) if child.deadlock else ""
    if death:
        values["child"] = f"worker {death.pid}"
        values["signal"] = signal_name(death.signal)
        values["forked_at"] = death.forked_at or ""
    return values


def of_cause(cause: catalogue.Cause, count: int, values: dict[str, str]) -> Iterator[str]:
    if cause.explanation:
        yield fill(cause.explanation, count, values)
    for name, text in catalogue.DETAILS.items():
        if values.get(name) and name in cause.details:
            yield fill(text, count, values)
