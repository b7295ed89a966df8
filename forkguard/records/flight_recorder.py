"""Adds the entries of torch's flight recorder to the calls that our own hooks have seen."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

if TYPE_CHECKING:
    from forkguard.records.calls import Call

_TYPES = {
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "Int": "int32",
    "Long": "int64",
    "Short": "int16",
}
# Only in these is the input the same size on every rank, and the size that our hooks give.
_SIZED = ("all_reduce", "broadcast", "reduce", "all_gather_base")


def _in_our_terms(entry: Call) -> Call:
    name = entry.name.partition(":")[2].lstrip("_") or entry.name
    kind = _TYPES.get(entry.type or "") if name in _SIZED else None
    return entry._replace(name=name, type=kind, count=entry.count if kind else None)


def merged(hooked: Sequence[Call], entries: Sequence[Call]) -> tuple[Call, ...]:
    """A hook knows the line and the root. The recorder knows whether the call has finished."""
    own = {(call.group, call.number): call for call in hooked if call.is_numbered}
    recorded, last_done = [], {}
    for entry in entries:
        call = own.pop((entry.group, entry.number), None) or _in_our_terms(entry)
        recorded.append(call if call.state == "failed" else call._replace(state=entry.state))
        if entry.state == "done":
            last_done[entry.group] = entry.number or 0
    older: list[Call] = []
    newer: list[Call] = []
    for call in hooked:
        if not call.is_numbered:
            (newer if call is hooked[-1] else older).append(call)
        elif (call.group, call.number) in own:
            is_older = (call.number or 0) < last_done.get(call.group, 0)
            older += [call._replace(state="done")] if is_older else []
            newer += [] if is_older else [call]
    return (*older, *recorded, *newer)
