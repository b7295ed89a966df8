"""The wording of a stall that the watchdogs saw. "[is|are]" follows the number of ranks."""

from __future__ import annotations

from typing import NamedTuple


class Cause(NamedTuple):
    story: str
    fixes: tuple[str, ...]
    details: tuple[str, ...] = ()  # of DETAILS, each told if it is known
    no_help: tuple[str, ...] = ()


WAITS = "{ranks} [waits|wait] in {call}, for {seconds}."
WAITED = "{ranks} waited in {call}, for {seconds}."

TITLES = {
    "slow": "{ranks} [is|are] slow, and the others wait",
    "stuck": "{ranks} [is|are] stuck, and the others wait",
    "dead": "{ranks} [is|are] dead, and the job hangs on",
    "exited-early": "{ranks} exited early, and the others wait",
    "different-collective": "{ranks} [is in a different collective|are in different collectives]",
    "different-communicator": "{ranks} [is on a different communicator|differ in the communicator]",
    "unknown": "the others wait for {ranks}",
    "all-present": "every rank is in the collective, and it does not finish",
    "all-starting": "every rank is starting up, and that does not finish",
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
    "last_call": "The last call that [it|they] finished was {last_call}.",
}

_PATIENT = ("if this wait is expected, raise --stall-after above it",)
_NO_TIMEOUT = ("a longer timeout: this wait does not end",)
_SAME_CALLS = "make every rank call the same collectives, in the same order"
_UNDER_A_CONDITION = "look for a collective under a condition such as rank == 0"
_UNEVEN = (
    "give every rank the same number of batches, or use hvd.join() or DDP's join()",
    "if an exception ended it, run python -m mpi4py, which aborts the whole job on one",
)
_FIRST_FAILURE = ("read that rank's last output, and dmesg on its host for the OOM killer",)


def _slow(doing: str) -> Cause:
    return Cause(f"{{ranks}} had not got there: [it was|they were] {doing}{{at}}.", _PATIENT)


CAUSES = {
    "computing": _slow("still computing"),
    "spinning": _slow("still computing, in one native call"),
    "transferring": _slow("still reading or writing"),
    "calling": _slow("still making other calls"),
    "sleeping": _slow("in a sleep that ends soon"),
    "idle": _slow("{doing}"),
    "brief": Cause(
        "{ranks} arrived before [it|they] could be asked where [it was|they were].", _PATIENT
    ),
    "unplaced": Cause("It cleared before a late rank was found.", _PATIENT),
    "blocked": Cause(
        "{ranks} never got there: [it is|they are] {doing}{at}, and [uses|use] no CPU.",
        ("find what should have ended that wait: report -v shows every thread", *_PATIENT),
        ("last_call",),
    ),
    "stopped": Cause(
        "{ranks} never got there: a signal or a debugger has stopped [it|them]{at}.",
        ("kill -CONT lets it go on",),
    ),
    "endless-spin": Cause(
        "{ranks} never got there: [it burns|they burn] CPU in one native call{at}.",
        ("look at the loop in the native stack", *_PATIENT),
    ),
    "endless": Cause(
        "{ranks} never got there: [it has|they have] been busy for ten times the limit, now{at}.",
        ("look for a loop that does not end", *_PATIENT),
    ),
    "child-blocked": Cause(
        "{ranks} never got there: [it is|they are]{at}, waiting for {child}, "
        "which is {child_doing}{child_at}.",
        ("find what should have ended the child's wait", *_PATIENT),
        ("forked_at",),
    ),
    "inherited-lock": Cause(
        "{ranks} never got there: [it is|they are]{at}, waiting for {child}, "
        "which is blocked on a lock{child_at}.",
        (
            "if another thread held that lock at the fork, nobody in the child can release it: "
            "fork before that thread starts",
            "or give the child a new lock, by os.register_at_fork(after_in_child=...)",
        ),
        ("forked_at",),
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
        "{ranks} never got there: [it|they] started over{at} ({problem}).",
        ("exit instead, and restart the whole job by a loop around the launcher",),
        no_help=_NO_TIMEOUT,
    ),
    "aborted-at-fork": Cause(
        "{ranks} aborted in the fork{at} ({problem}).",
        ("cure that fork, and this goes with it",),
    ),
    "failed": Cause("{ranks} exited with status {status}.", _FIRST_FAILURE, ("last_call",)),
    "vanished": Cause(
        "{ranks} did not answer, and did not exit: [it was|they were] killed or frozen, "
        "or a host is lost.",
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
        "{ranks} [is|are] in {call}, on another communicator than the rest.",
        ("give the call the same communicator or group on every rank", _SAME_CALLS),
        no_help=_NO_TIMEOUT,
    ),
    "message-cycle": Cause(
        "{ranks} [is|are] in {call}, and so is the rank that could end that wait.",
        ("let one side receive first, or use Sendrecv or nonblocking calls", "check the tags"),
        no_help=_NO_TIMEOUT,
    ),
    "all-present": Cause(
        "No rank is missing: the transfer is long, the network fails, or the arguments differ.",
        ("check that counts, types and the root agree on every rank", "check the network"),
    ),
    "all-starting": Cause(
        "No rank is missing: the start is slow, or the ranks cannot reach one another.",
        ("check the network, and the interface that the job picks", *_PATIENT),
    ),
    "members-unknown": Cause(
        "forkguard could not learn who else belongs to that group, so it blames no rank.",
        ("look below for a member that is not in the call",),
    ),
    "unmeasured": Cause(
        "{ranks} had not got there: [it is|they are] {doing}{at}.",
        ("forkguard stacks shows whether it moves",),
    ),
    "unanswered": Cause(
        "{ranks} [is|are] alive, but [has|have] not answered.",
        ("forkguard stacks, on that host, looks at it from outside",),
    ),
    "unwatched": Cause(
        "Nothing is known of {ranks}: unguarded, not yet started, or recording on another host.",
        ("if the hosts share no directory, forkguard explain merges the ranks' words in the log",),
    ),
}
