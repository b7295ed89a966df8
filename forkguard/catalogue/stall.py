"""The wording of stall findings. In "[is|are]", the number of ranks selects the form."""

from __future__ import annotations

import re
from typing import NamedTuple

_FEATURES = r"(?:((?:(?:mpi|nccl|torch|horovod|python) ?)+): )?(.*)"


class Cause(NamedTuple):
    explanation: str
    fixes: tuple[str, ...]
    details: tuple[str, ...] = ()  # keys of DETAILS, each printed if its value is known
    no_help: tuple[str, ...] = ()
    title: str = ""  # in place of the state's

    def fixes_for(self, *features: str) -> tuple[str, ...]:
        """A fix that starts with "torch python: " is only for jobs with all of those features."""
        parts = (re.fullmatch(_FEATURES, fix) for fix in self.fixes)
        return tuple(
            part[2] for part in parts if part and set((part[1] or "").split()) <= {*features}
        )


WAITS = "{ranks} [waits|wait] in {call}{length}."
WAITED = "{ranks} waited in {call}{length}."
CYCLE = "This is a cycle, in which each rank waits for the next: {steps}."
NO_PROGRESS = "No call, line or I/O has moved for {length}, and no rank waits for another."

TITLES = {
    "slow": "{ranks} [is|are] slow, and the others wait",
    "stuck": "{ranks} [is|are] stuck, and the others wait",
    "dead": "{ranks} died, but the job is still running",
    "exited-early": "{ranks} exited early, and the others wait",
    "different-collective": "{ranks} [is in a different collective|are in different collectives]",
    "different-communicator": "{ranks} [is|are] on a different {group}",
    "unknown": "the others wait for {ranks}",
    "all-present": "every rank is in the collective, and it does not finish",
    "all-starting": "every rank is in start-up, and it does not finish",
    "all-on-gpu": "every rank waits for the GPU, and their calls agree",
    "no-progress": "the job makes no progress",
    "rendezvous": "torchrun waits in its rendezvous, and has started no rank",
    "cut-short": "ranks were waiting when the job was stopped",
    "members-unknown": "ranks wait in a group whose members are not all known",
}
CLEARED_TITLES = {
    "slow": "{ranks} [was|were] slow, and the stall cleared",
    "brief": "a collective was slow, and the stall cleared",
}
OUTCOMES = {
    "ended": ("forkguard then ended the job (--kill-on-stall).",),
    "failed": ("The wait then ended in an error.",),
    "stopped": ("The job was then told to stop (SIGTERM).",),
}
DETAILS = {
    "forked_at": "{child} was forked at {forked_at}.",
    "last_call": "[Its|Their] last finished call was {last_call}.",
    "deadlock": "{deadlock}",
    "now": "{ranks} [is|are] now in {now}.",
}

_RAISE_LIMIT = (
    "if this wait is expected, raise --stall-after above it",
    "python: or put it in a block: with forkguard.expect_wait():",
)
_NO_TIMEOUT = ("a longer timeout: this wait does not end",)
_SAME_CALLS = "make every rank call the same collectives, in the same order"
_UNDER_A_CONDITION = "look for a collective under a condition such as rank == 0"
_UNEVEN = (
    "torch: give every rank the same number of batches, as DistributedSampler with drop_last does",
    "torch: or run the loop inside torch.distributed.algorithms.Join",
    "horovod: give every rank the same number of batches, or call hvd.join() after the loop",
    "mpi: make every rank run the same number of steps, and use MPI_Abort on an error path",
    "nccl: make every rank run the same number of steps",
)
_NO_GRADIENTS = (
    "if a rank can skip part of the model, pass find_unused_parameters=True to DDP",
    "if a rank can skip backward(), as for a bad batch, make all ranks decide that together",
)
_BEFORE_THE_STOP = ("lower --stall-after, so that the report comes before the job is stopped",)
_FIRST_FAILURE = ("read that rank's last output, and dmesg on its host for the OOM killer",)


def _differs(title: str, *fixes: str, explanation: str = "") -> Cause:
    """For a divergence, whose sides are listed before the explanation."""
    return Cause(explanation, fixes, ("now",), _NO_TIMEOUT, title)


def _slow(doing: str) -> Cause:
    return Cause(f"{{ranks}} had not got there: [it was|they were] {doing}{{at}}.", _RAISE_LIMIT)


CAUSES = {
    "computing": _slow("still computing"),
    "spinning": _slow("still computing, in one native call"),
    "transferring": _slow("still reading or writing"),
    "calling": _slow("still making other calls"),
    "sleeping": _slow("in a sleep that ends soon"),
    "idle": _slow("{doing}"),
    "on-gpu": Cause(
        "{ranks} had not got there: [it waits|they wait] for [its|their] own GPU{at}.",
        ("look for a long kernel before that line", *_RAISE_LIMIT),
    ),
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
    "exited": Cause("{ranks} ran to [its|their] end, and exited.", _UNEVEN, ("last_call",)),
    "raised": Cause(
        "{ranks} raised {exception}{at}.",
        (
            "fix that exception; it caused this stall",
            "mpi: start the job with python -m mpi4py, so that an exception ends every rank",
        ),
        no_help=_NO_TIMEOUT,
        title="{ranks} raised an exception, and the others wait",
    ),
    "shutting-down": Cause(
        "{ranks} [has|have] finished, and [waits|wait] in {call}.",
        _UNEVEN,
        ("last_call",),
        _NO_TIMEOUT,
    ),
    "different-collective": _differs("", _SAME_CALLS, _UNDER_A_CONDITION),
    "different-call": Cause(
        "{ranks} [is|are] in {call}.", (_SAME_CALLS, _UNDER_A_CONDITION), no_help=_NO_TIMEOUT
    ),
    "different-type": _differs(
        "{ranks} passed a different type to a collective",
        "convert the value to one type on every rank: an empty sum is often an integer",
    ),
    "different-count": _differs(
        "{ranks} passed a different size to a collective",
        "pad the data to one size on every rank",
        "torch: or exchange the sizes first, or use all_gather_object",
        "mpi: or exchange the sizes first, and use the call's v variant",
    ),
    "different-root": _differs(
        "{ranks} passed a different root to a collective", "pass the same root on every rank"
    ),
    "different-order": _differs(
        "{ranks} made the same collectives in a different order",
        "make the calls in one order on every rank",
        "python: look for a loop over a set, or over a dict that each rank fills in its own order",
    ),
    "lone-call": _differs(
        "{ranks} made a collective call that the others do not make",
        "move the call out of a condition such as rank == 0, so that every rank makes it",
        explanation="No other rank calls from that line.",
    ),
    "extra-call": Cause(
        "{ranks} [is|are] in {call}, but the others have finished.",
        (_UNDER_A_CONDITION, *_UNEVEN),
        no_help=_NO_TIMEOUT,
        title="{ranks} made a collective call too many",
    ),
    "extra-step": _differs(
        "{ranks} [is|are] in one training step more than the others",
        *_UNEVEN,
        explanation="That call is DDP's own, and the others have left the loop.",
    ),
    "fewer-steps": _differs(
        "{ranks} went on, while the others are in one more training step",
        *_UNEVEN,
        "if the call is under a condition on the rank, make every rank call it",
        _NO_GRADIENTS[0],
    ),
    "no-gradients": _differs(
        "{ranks} did not reduce [its|their] gradients",
        *_NO_GRADIENTS,
        *_UNEVEN[:1],
        explanation="DDP reduces only once backward() has given every parameter a gradient.",
    ),
    "unmatched-receive": Cause(
        "{ranks} [is|are] in {call}, which does not fit the message that was sent: {sent}.",
        ("give the send and the receive the same tag, peer and group",),
        no_help=_NO_TIMEOUT,
        title="{ranks} [waits|wait] for a message that nobody has sent",
    ),
    "different-communicator": Cause(
        "{ranks} [is|are] in {call}, on {group}, where the others are not.",
        ("pass the same group to the call on every rank", _SAME_CALLS),
        no_help=_NO_TIMEOUT,
    ),
    "message-cycle": Cause(
        "{ranks} [is|are] in {call}, waiting for a rank that is also waiting.",
        (
            "order the calls so that one side sends while the other receives",
            "mpi: or use MPI_Sendrecv, or nonblocking calls",
            "torch: or post both with batch_isend_irecv",
            "nccl: or put both between ncclGroupStart and ncclGroupEnd",
        ),
        no_help=_NO_TIMEOUT,
        title="{ranks} [is|are] deadlocked, waiting for messages",
    ),
    "all-present": Cause(
        "No rank is missing, and their calls agree as far as they were seen.",
        ("check the arguments that may differ between ranks", "check the network", *_RAISE_LIMIT),
    ),
    "all-on-gpu": Cause(
        "No rank is missing, so it is a kernel or the network. No rank is blamed.",
        (
            "look for a kernel that does not end: nvidia-smi and dmesg show a failed GPU",
            "run with NCCL_DEBUG=WARN, which shows a failed link",
            *_RAISE_LIMIT,
        ),
    ),
    "all-starting": Cause(
        "No rank is missing: the start is slow, or the ranks cannot reach one another.",
        ("check the network, and the interface that the job picks", *_RAISE_LIMIT),
    ),
    "members-unknown": Cause(
        "forkguard could not learn which ranks that call waits for, so it blames no rank.",
        ("look below for a rank that is not in the call",),
    ),
    "cut-short": Cause(
        "Several ranks were killed before they could record where they were, so none is blamed.",
        _BEFORE_THE_STOP,
    ),
    "no-dump-at-stop": Cause(
        "{ranks} left no record of where [it was|they were].", _BEFORE_THE_STOP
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

# For a job in which nobody waits for a rank. Here {ranks} may be a process that is no rank.
IDLE_CAUSES = {
    **{
        name: CAUSES[name]._replace(
            explanation=CAUSES[name].explanation.replace(
                " never got there: [it is|they are]", " [is|are]"
            ),
        )
        for name in ("blocked", "child-blocked", "child-died", "fork-deadlock")
    },
    "rendezvous": Cause(
        "Its agent waits for the other nodes to join.",
        (
            "check that every node has started, with the same --nnodes and rendezvous address",
            "check that each can reach that address and port",
        ),
    ),
}
