"""The wording of stall findings. In "[is|are]", the number of ranks selects the form."""

from __future__ import annotations

from typing import NamedTuple


class Cause(NamedTuple):
    explanation: str
    fixes: tuple[str, ...]
    details: tuple[str, ...] = ()  # keys of DETAILS, each printed if its value is known
    no_help: tuple[str, ...] = ()


WAITS = "{ranks} [waits|wait] in {call}{length}."
WAITED = "{ranks} waited in {call}{length}."

TITLES = {
    "slow": "{ranks} [is|are] slow, and the others wait",
    "stuck": "{ranks} [is|are] stuck, and the others wait",
    "dead": "{ranks} died, but the job is still running",
    "exited-early": "{ranks} exited early, and the others wait",
    "different-collective": "{ranks} [is in a different collective|are in different collectives]",
    "different-communicator": "{ranks} [is|are] on a different communicator",
    "unknown": "the others wait for {ranks}",
    "all-present": "every rank is in the collective, and it does not finish",
    "all-starting": "every rank is in start-up, and it does not finish",
    "members-unknown": "ranks wait in a group whose members are not all known",
}
CLEARED_TITLES = {
    "slow": "{ranks} [was|were] slow, and the stall cleared",
    "brief": "a collective was slow, and the stall cleared",
}
OUTCOMES = {
    "ended": ("forkguard then ended the job (--kill-on-stall).",),
    "failed": ("The wait then ended in an error.",),
}
DETAILS = {
    "forked_at": "{child} was forked at {forked_at}.",
    "last_call": "[Its|Their] last finished call was {last_call}.",
    "deadlock": "{deadlock}",
}

_RAISE_LIMIT = ("if this wait is expected, raise --stall-after above it",)
_NO_TIMEOUT = ("a longer timeout: this wait does not end",)
_SAME_CALLS = "make every rank call the same collectives, in the same order"
_UNDER_A_CONDITION = "look for a collective under a condition such as rank == 0"
_UNEVEN = (
    "give every rank the same number of batches, or use hvd.join() or DDP's join()",
    "if it raised, start it with python -m mpi4py, so that an exception aborts the whole job",
)
_FIRST_FAILURE = ("read that rank's last output, and dmesg on its host for the OOM killer",)


def _slow(doing: str) -> Cause:
    return Cause(f"{{ranks}} had not got there: [it was|they were] {doing}{{at}}.", _RAISE_LIMIT)


CAUSES = {
    "computing": _slow("still computing"),
    "spinning": _slow("still computing, in one native call"),
    "transferring": _slow("still reading or writing"),
    "calling": _slow("still making other calls"),
    "sleeping": _slow("in a sleep that ends soon"),
    "idle": _slow("{doing}"),
    "brief": Cause(
        "{ranks} arrived before forkguard could record where [it was|they were].", _RAISE_LIMIT
    ),
    "unplaced": Cause("It cleared before a late rank was found.", _RAISE_LIMIT),
    "blocked": Cause(
        "{ranks} never got there: [it is|they are] {doing}{at}, and [uses|use] no CPU.",
        ("find what should have ended that wait: report -v shows every thread", *_RAISE_LIMIT),
        ("last_call",),
    ),
    "stopped": Cause(
        "{ranks} never got there: a signal or a debugger has stopped [it|them]{at}.",
        ("resume it with kill -CONT",),
    ),
    "endless-spin": Cause(
        "{ranks} never got there: [it spins|they spin] inside one native call{at}.",
        ("look at the loop in the native stack", *_RAISE_LIMIT),
    ),
    "endless": Cause(
        "{ranks} never got there: [it has|they have] been busy{at}, "
        "with no collective call for {quiet}.",
        ("look for a loop that does not end", *_RAISE_LIMIT),
    ),
    "child-blocked": Cause(
        "{ranks} never got there: [it is|they are]{at}, waiting for {child}, "
        "which is {child_doing}{child_at}.",
        ("find what should have ended the child's wait", *_RAISE_LIMIT),
        ("forked_at",),
    ),
    "fork-deadlock": Cause(
        "{ranks} never got there: [it is|they are]{at}, waiting for {child}, "
        "which waits{child_at} for threads that only its parent has.",
        (),  # They are the deadlock's own.
        ("forked_at", "deadlock"),
        _NO_TIMEOUT,
    ),
    "child-died": Cause(
        "{ranks} never got there: [it is|they are] {doing}{at}, and {signal} has killed {child}.",
        (
            "find why the worker died: SIGKILL is often the OOM killer, which dmesg shows",
            "wait with a timeout, or use ProcessPoolExecutor, which notices a dead worker",
        ),
        ("forked_at",),
        _NO_TIMEOUT,
    ),
    "restarted": Cause(
        "{ranks} never got there: [it|they] restarted{at} ({problem}).",
        ("exit instead, and restart the whole job with a loop around the launcher",),
        no_help=_NO_TIMEOUT,
    ),
    "aborted-at-fork": Cause(
        "{ranks} aborted in the fork{at} ({problem}).",
        ("fix that fork; it caused this stall",),
    ),
    "failed": Cause("{ranks} exited with status {status}.", _FIRST_FAILURE, ("last_call",)),
    "vanished": Cause(
        "{ranks} did not answer, and did not exit: [it was|they were] killed or frozen, "
        "or a host is down.",
        _FIRST_FAILURE,
    ),
    "exited": Cause("{ranks} ran to [its|their] end, and exited.", _UNEVEN[:1], ("last_call",)),
    "shutting-down": Cause(
        "{ranks} [has|have] finished or raised, and [waits|wait] in {call}.",
        _UNEVEN,
        ("last_call",),
        _NO_TIMEOUT,
    ),
    "different-collective": Cause(
        "{ranks} [is|are] in {call}.", (_SAME_CALLS, _UNDER_A_CONDITION), no_help=_NO_TIMEOUT
    ),
    "different-communicator": Cause(
        "{ranks} [is|are] in {call}, on a different communicator from the others.",
        ("give the call the same communicator or group on every rank", _SAME_CALLS),
        no_help=_NO_TIMEOUT,
    ),
    "message-cycle": Cause(
        "{ranks} [is|are] in {call}, waiting for a rank that is also waiting.",
        ("let one side receive first, or use Sendrecv or nonblocking calls", "check the tags"),
        no_help=_NO_TIMEOUT,
    ),
    "all-present": Cause(
        "No rank is missing: the transfer is long, the network fails, or the arguments differ.",
        ("check that counts, types and the root agree on every rank", "check the network"),
    ),
    "all-starting": Cause(
        "No rank is missing: the start is slow, or the ranks cannot reach one another.",
        ("check the network, and the interface that the job picks", *_RAISE_LIMIT),
    ),
    "members-unknown": Cause(
        "forkguard could not learn who else belongs to that group, so it blames no rank.",
        ("look below for a member that is not in the call",),
    ),
    "unmeasured": Cause(
        "{ranks} had not got there: [it is|they are] {doing}{at}.",
        ("run forkguard stacks to see whether it makes progress",),
    ),
    "unanswered": Cause(
        "{ranks} [is|are] alive, but [has|have] not answered.",
        ("run forkguard stacks on that host to read its stacks from outside",),
    ),
    "unwatched": Cause(
        "Nothing is known of {ranks}: unguarded, not yet started, or recording on another host.",
        ("if the hosts share no directory, run forkguard explain on the job's log",),
    ),
}
