"""An inference engine gave up on its workers. vLLM's line on broadcast blocks is no failure."""

from __future__ import annotations

from forkguard.catalogue.terms import fix, headline, no_help, why
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.model import WATCH_THE_RANKS, Culprit, EndingRule, Tier
from forkguard.diagnosis.logs.signatures import Signature

_TIMEOUT = Signature(
    "RPC call to|Engine iteration timed out|Watchdog timeout (self",
    r"""RPC call to (?P<detail>\w{1,60}?) timed out | Engine iteration timed out
    | Watchdog timeout \(self\.watchdog_timeout""",
    is_witness=True,
    is_final=True,
)

_LINES = (
    headline("the engine timed out waiting for its workers"),
    why("It was waiting in {method}."),
    why("The engine only waited, and it does not name the worker that hung."),
    fix("look for Xid errors in dmesg, and try --enforce-eager to rule out compiled graphs"),
    no_help("a larger /dev/shm: the line on shared memory blocks only says that nothing came"),
)


def _blame(evidence: Evidence) -> Culprit | None:
    messages = evidence.standing(_TIMEOUT)
    return (
        Culprit(Tier.TIMEOUT, messages, values={"method": messages[0].detail}) if messages else None
    )


RULE = EndingRule(
    "engine-timeout",
    'vLLM\'s "RPC call to ... timed out"',
    "none",
    (_TIMEOUT,),
    _blame,
    _LINES,
    WATCH_THE_RANKS,
    is_problem=True,
)
