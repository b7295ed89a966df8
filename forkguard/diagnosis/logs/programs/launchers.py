"""What launchers, schedulers and surviving ranks print about deaths. outcome.py weighs it."""

from __future__ import annotations

import functools
import signal

from forkguard.diagnosis.logs.matches import Kind
from forkguard.diagnosis.logs.signatures import GAP, RANK, Signature

SIGNAL_WORDS = {
    "Killed": signal.SIGKILL,
    "OutOfMemory": signal.SIGKILL,
    "Terminated": signal.SIGTERM,
    "Interrupt": signal.SIGINT,
    "Aborted": signal.SIGABRT,
    "Segmentation": signal.SIGSEGV,
    "Bus": signal.SIGBUS,
    "Illegal": signal.SIGILL,
    "Floating": signal.SIGFPE,
}
_SIGNAL_WORD = "|".join(SIGNAL_WORDS)
_TORCHRUN_ENTRY = rf"""(?<!_)rank: {RANK} (?:\(local_rank: (\d{{1,7}})\))? exitcode:
    (?P<detail>-?\d{{1,3}})"""

# The detail of a death is the launcher's word or number for it: see outcome.exit_of.
_death = functools.partial(Signature, is_final=True)
_last_word = functools.partial(Signature, is_final=True, ends_launch=True)
DEATHS = (
    RECORDED_DEATH := Kind(is_final=True),
    _last_word(
        "noticed that process rank|exited on signal",
        rf"noticed that process rank {RANK} {GAP} exited on (?P<detail>signal \d{{1,2}})",
    ),
    _last_word(
        "Process name:",
        rf"""Process name: (?:\[\[\d+,\d+\], | \[[\w@.-]+,)? {RANK} \]*
        Exit code: (?P<detail>\d{{1,3}})""",
    ),
    SRUN_DEATH := _death(
        "srun: error:",
        rf"""srun: error: [^\0]{{0,80}}? tasks? (?P<ranks>[\d,-]{{1,2000}}):
        (?P<detail>Exited (?:with exit code \d{{1,3}})? | {_SIGNAL_WORD})""",
    ),
    ROOT_CAUSE := _last_word(
        "first observed failure", rf"observed failure {GAP} {_TORCHRUN_ENTRY}"
    ),
    TORCHRUN_ENTRY := _death("exitcode  :|exitcode :", _TORCHRUN_ENTRY),
    # torchrun prints this before its table, and also before a restart. It has only a local rank.
    TORCHRUN_FAILED := _last_word(
        "failed (exitcode:", r"failed \(exitcode: (?P<detail>-?\d{1,3})\) local_rank: (\d{1,4}) \("
    ),
    HYDRA_DEATH := _death(
        "BAD TERMINATION",
        rf"""BAD TERMINATION OF [^\0]{{0,50}}? (?:RANK {RANK})? PID {GAP}
        (?P<detail>(?:SIGNAL|CODE): \d{{1,3}})""",
    ),
    _death("EXIT STRING", r"EXIT STRING: [A-Za-z]{1,40} \((?P<detail>signal \d{1,2})\)"),
    # horovodrun, DeepSpeed, Lightning, torch.multiprocessing and Cray's PALS
    _death(
        "exit with status code", rf"Process {RANK} exit with status code (?P<detail>\d{{1,3}})\."
    ),
    DEEPSPEED_DEATH := _last_word(
        "exits with return code", r"exits with return code = (?P<detail>-?\d{1,3})"
    ),
    # These two count the processes of one host. That number is their field.
    LIGHTNING_DEATH := _death(
        "Child process with PID",
        r"""(?:\[rank: (\d{1,4})\])? Child process with PID \d+ terminated with code
        (?P<detail>-?\d{1,3})\.""",
    ),
    SPAWN_DEATH := _death(
        "terminated with signal SIG",
        r"(?:process (\d{1,4}))? terminated with signal (?P<detail>SIG(?:KILL|TERM|SEGV|ABRT|BUS))",
    ),
    _death(
        "died from signal|exited with code",
        rf"(?m)(?:^|: )rank {RANK} (?:died from|exited with) (?P<detail>(?:signal|code) \d{{1,3}})",
        keeps_spaces=True,
    ),
    # A shell prints this for its own command, so the line's label is the rank.
    SHELL_DEATH := _death(
        "Killed|Segmentation fault|Aborted (core|Bus error|Illegal instruction|Floating point exc",
        rf"(?m)^(?:\S+: line \d+: +\d+ )?(?P<detail>{_SIGNAL_WORD})(?<!Terminated|.Interrupt)"
        r"(?: fault| error| instruction| point exception)?(?: +\(core dumped\)|  |\s*$)",
        keeps_spaces=True,
    ),
)
# A rank that prints one of these only saw another rank go away.
PEER_LOST = (
    Signature(
        "mca_btl_tcp_frag|unexpectedly disconnected|has lost communication|has been shut down"
        "|Communication error with|MPI_ERR_PROC_FAILED",
        rf"""(?:readv|writev) (?:failed|error) [^\0]{{0,40}}? (?:Connection reset|Broken pipe)
        | peer process has unexpectedly disconnected | (?:ORTE|PRTE) has lost communication
        | Horovod has been shut down | Communication error with rank {RANK}
        | MPI_ERR_PROC_FAILED""",
        is_witness=True,
    ),
    NCCL_PEER_LOST := Signature(
        "remote process exited|by remote peer",
        """remote process exited or there was a network error
        | Connection (?:closed|reset) by remote peer""",
        is_witness=True,
    ),
    Signature(
        "gloo/transport|MPID|MPIR_",
        r"(?:gloo/transport|MPID|MPIR_) [^\0]{0,120}? (?:(?:closed|reset) by peer|socket closed)",
        from_each_rank="gloo/transport",
        is_witness=True,
    ),
    Signature(
        # The host of torch's store is gone.
        "Failed to recv, got 0|RendezvousConnectionError|got error: Connection reset",
        r"""(?:Error|got error): Failed to recv, got 0 | RendezvousConnectionError:
        | got error: Connection reset""",
        is_witness=True,
    ),
)
SCHEDULER_KILLS = (
    TIME_LIMIT := _death(
        "DUE TO TIME LIMIT|job killed: walltime|TERM_RUNLIMIT|exception type=timeout"
    ),
    PREEMPTION := _death("DUE TO PREEMPTION|DUE TO JOB REQUEUE"),
)
SIGNATURES = (
    *(kind for kind in DEATHS if isinstance(kind, Signature)),
    *PEER_LOST,
    *SCHEDULER_KILLS,
    SLURM_CANCELLED := _death("CANCELLED AT"),
    REQUEUED := _last_word("DUE TO PREEMPTION|DUE TO JOB REQUEUE|DUE TO NODE FAIL"),
    SPAWN_EXCEPTION := Signature(
        "with the following error", r"-- Process (\d{1,4}) terminated with the"
    ),
    STOPPING := Signature("closing signal|Killing subprocess"),
    INTERRUPTED := Signature("KeyboardInterrupt|^C", is_clue=True),
    # After one of these, the launcher itself kills the ranks that are left.
    CLEAN_UP := Signature(
        "Terminating StepId|Terminating job step|Job step aborted|forcefully exiting via"
        "|Forcefully terminating all"
    ),
    TORCHRUN := Signature(
        "torch.distributed.elastic|torch/distributed/elastic|torchrun"
        "|torch/distributed/run.py|torch.distributed.run|for each process to be 1"
        "|elastic/errors.html|received by PID",
        is_clue=True,
    ),
    TORCHRUN_PID := Signature(
        "closing signal|(pid: ",
        r"(?:Sending process | (?:_rank|exitcode): -?\d+ \(pid:) (?P<detail>\d{1,9}) [c)]",
    ),
)
CANCELLED = (SLURM_CANCELLED, INTERRUPTED)
SCHEDULER_STOPS = (SLURM_CANCELLED, *SCHEDULER_KILLS)
