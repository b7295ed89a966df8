"""The wording of findings about calls that did not hang."""

from __future__ import annotations

from forkguard.catalogue.terms import Problem

MISMATCH, STRAGGLER = "collective-mismatch", "straggler"

MISMATCH_TITLES = {
    "operation": "{ranks} made a different collective call",
    "type": "{ranks} passed a different type to a collective",
    "count": "{ranks} passed a different size to a collective",
    "root": "{ranks} passed a different root to a collective",
}
MISMATCH_RESULT = "Such a call aborts a rank, or gives wrong values with no error."

STRAGGLER_TITLES = ("{ranks} is late at most steps", "{ranks} are late at most steps")
STRAGGLER_WHY = (
    "Waiting for {ranks} cost the others {share} of the job's time, counted over the {elapsed} "
    "since its first collective."
)
STRAGGLER_FIXES = (
    "if the same rank is late on other hosts too, look for work that only it does, or larger input",
    "if not, check its host: CPU binding, other processes, a slow disk or thermal throttling",
)

PROBLEMS = {
    MISMATCH: Problem(
        "ranks passed different arguments to one collective",
        'wrong sums with no error, or gloo\'s "EnforceNotMet"',
        "[`--stall-after`](../hangs.md#calls-that-do-not-hang) compares the ranks' calls when the "
        "job ends.",
    ),
    STRAGGLER: Problem(
        "one rank is late at most steps",
        "a job that is slower than on fewer hosts, with idle GPUs",
        "[`--stall-after`](../hangs.md#calls-that-do-not-hang) compares how long each rank waits.",
    ),
}
