"""The scheduler stopped the job at its time limit. An earlier failure comes before this."""

from __future__ import annotations

from forkguard._util.text import duration
from forkguard.catalogue.terms import fix, headline, why
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.model import WATCH_THE_RANKS, Culprit, EndingRule, Tier
from forkguard.diagnosis.logs.programs import launchers, silence

_LINES = (
    headline("the job reached its time limit, after {silence} of silence", "silent"),
    headline("the job reached its time limit"),
    why("It was still printing within {silence} of the stop.", "active"),
    why("It may have hung, or its output may have been buffered and lost.", "silent"),
    why("Nothing shows whether it was still making progress.", unless="active silent"),
    fix(
        "ask for more time, or save a checkpoint on a signal: sbatch --signal=USR1@300",
        unless="silent",
    ),
    fix("find out whether it hangs before you ask for more time", "silent"),
)


def _blame(evidence: Evidence) -> Culprit | None:
    messages, seconds = evidence.current(launchers.TIME_LIMIT), evidence.silence
    if not messages:
        return None
    if seconds is None:
        return Culprit(Tier.STOPPED, messages[:1])
    conditions = ["silent" if seconds > silence.LONGEST_STEP else "active"]
    return Culprit(
        Tier.STOPPED, messages[:1], (), conditions, {"silence": duration(max(60, seconds))}
    )


RULE = EndingRule(
    "time-limit",
    '"DUE TO TIME LIMIT"',
    "none",
    (),
    _blame,
    _LINES,
    WATCH_THE_RANKS._replace(unless="active"),
)
