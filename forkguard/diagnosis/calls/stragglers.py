"""Finds the ranks that are late at most steps.

The last rank to reach a collective waits the least in it. So only each rank's own waiting time is
used, and no clocks are compared.
"""

from __future__ import annotations

import statistics
from typing import Iterator, NamedTuple

from forkguard._util.text import duration, ranks_phrase
from forkguard.catalogue import Advice, calls
from forkguard.diagnosis.calls.launches import Launch
from forkguard.diagnosis.model import Finding
from forkguard.records.calls import Pace

_FEWEST_STEPS = 6
_MOST_STEPS = 2 / 3
_LEAST_SECONDS, _LEAST_SHARE = 1.0, 0.1
_SHORTEST_WAIT = 0.02  # several ticks of the clock that times it


class _Lateness(NamedTuple):
    steps: int  # in which the rank was late
    seconds: float


def _slices(pace: Pace, width: int) -> list[float]:
    step = max(1, width // pace.calls_in_slice)
    return [sum(pace.waited[at : at + step]) for at in range(0, len(pace.waited), step)]


def _lateness(paces: dict[int, Pace]) -> tuple[int, dict[int, _Lateness]]:
    """Return the number of slices in which the ranks waited, and who kept them waiting."""
    width = max(pace.calls_in_slice for pace in paces.values())
    slices = list(zip(*(_slices(pace, width) for pace in paces.values())))
    usual_waits = [statistics.median_high(waits) for waits in slices]
    # Short waits between the long ones are the other collectives of the same step.
    least = max(_SHORTEST_WAIT, statistics.fmean(usual_waits or [0]) / 4)
    steps = [(usual, waits) for usual, waits in zip(usual_waits, slices) if usual >= least]
    late: dict[int, _Lateness] = {}
    for usual, waits in steps:
        for rank, waited in zip(paces, waits):
            if waited < usual / 2:
                before = late.get(rank, _Lateness(0, 0.0))
                late[rank] = _Lateness(before.steps + 1, before.seconds + usual - waited)
    return len(steps), late


def findings(launch: Launch) -> Iterator[Finding]:
    paces = {rank: log.pace for rank, log in launch.logs.items() if log.pace and log.pace.waited}
    if len(paces) < 2:
        return
    steps, late = _lateness(paces)
    costs = {
        rank: seconds
        for rank, (count, seconds) in late.items()
        if count >= max(_FEWEST_STEPS, _MOST_STEPS * steps)
        and seconds >= max(_LEAST_SECONDS, _LEAST_SHARE * paces[rank].elapsed)
    }
    if not costs:
        return
    worst, ranks = max(costs, key=costs.__getitem__), tuple(sorted(costs))
    values = {
        "ranks": ranks_phrase(ranks),
        "share": f"{min(1.0, costs[worst] / max(paces[worst].elapsed, 0.001)):.0%}",
        "elapsed": duration(paces[worst].elapsed),
    }
    title = calls.STRAGGLER_TITLES[len(ranks) > 1].format(**values)
    advice = Advice(title, (calls.STRAGGLER_WHY.format(**values),), calls.STRAGGLER_FIXES, (), ())
    yield Finding(calls.STRAGGLER, "warning", title, advice, ranks)
