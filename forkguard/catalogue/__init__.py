"""Every problem that forkguard knows, with its wording and its fixes.

The shim's message, report, doctor and explain are all worded from these tables: the build turns
the shim's part into C. That is why a line's conditions are data and not code. The lines that
only a log can call for are beside their signatures, in diagnosis/logs/problems/.
"""

from __future__ import annotations

import re
from typing import Collection, Mapping, Sequence

from forkguard.catalogue import calls, efa_abort, from_logs, memory, restart, threads
from forkguard.catalogue.terms import Advice, Line

__all__ = ["PROBLEMS", "SHIM_LINES", "SHIM_PROBLEMS", "Advice", "advise"]

SHIM_PROBLEMS = {**efa_abort.PROBLEMS, **memory.PROBLEMS, **restart.PROBLEMS, **threads.PROBLEMS}
PROBLEMS = {**SHIM_PROBLEMS, **from_logs.PROBLEMS, **calls.PROBLEMS}
# child-may-hang is no problem, but its evidence is worded in the same way.
SHIM_LINES = {
    **{name: problem.lines for name, problem in SHIM_PROBLEMS.items()},
    threads.MAY_HANG: threads.MAY_HANG_LINES,
}

_BLANK = re.compile(r"\{(\w+)\}")


def advise(
    problem: str, conditions: Collection[str], values: Mapping[str, str], extra: Sequence[Line] = ()
) -> Advice:
    """Choose and fill in the lines that fit one situation. `extra` go before the problem's own."""
    chosen = [
        line
        for line in (*extra, *SHIM_LINES.get(problem, ()))
        if line.runtime in ("", values.get("runtime"))
        and line.holds_under(conditions)
        and all(values.get(name) for name in _BLANK.findall(line.text))
    ]

    def labelled(label: str) -> tuple[str, ...]:
        texts = (line.text for line in chosen if line.label == label)
        return tuple(_BLANK.sub(lambda blank: values[blank[1]], text) for text in texts)

    headline = next(iter(labelled("headline")), problem)
    return Advice(
        headline, labelled("why"), labelled("fix"), labelled("risky"), labelled("no help")
    )
