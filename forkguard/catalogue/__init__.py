"""Every problem that forkguard knows, with its wording and its cures.

The shim's message, report, doctor and explain are all worded from these tables: the build turns
the shim's part into C. That is why a line's conditions are data and not code.
"""

from __future__ import annotations

import re
from typing import Collection, Mapping

from forkguard.catalogue import efa_abort, from_logs, memory, restart
from forkguard.catalogue.terms import Advice

__all__ = ["PROBLEMS", "SHIM_PROBLEMS", "Advice", "advise"]

SHIM_PROBLEMS = {**efa_abort.PROBLEMS, **memory.PROBLEMS, **restart.PROBLEMS}
PROBLEMS = {
    name: problem._replace(lines=from_logs.EXTRA_LINES.get(name, ()) + problem.lines)
    for name, problem in {**SHIM_PROBLEMS, **from_logs.PROBLEMS}.items()
}

_BLANK = re.compile(r"\{(\w+)\}")


def advise(problem: str, conditions: Collection[str], values: Mapping[str, str]) -> Advice:
    """Choose and fill in the lines that fit one situation."""
    chosen = [
        line
        for line in (PROBLEMS[problem].lines if problem in PROBLEMS else ())
        if all(name in conditions for name in line.when.split())
        and not any(name in conditions for name in line.unless.split())
        and all(values.get(name) for name in _BLANK.findall(line.text))
    ]

    def labelled(label: str) -> tuple[str, ...]:
        texts = (line.text for line in chosen if line.label == label)
        return tuple(_BLANK.sub(lambda blank: values[blank[1]], text) for text in texts)

    headline = next(iter(labelled("headline")), problem)
    return Advice(
        headline, labelled("why"), labelled("fix"), labelled("risky"), labelled("no help")
    )
