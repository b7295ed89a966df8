"""Other releases and launchers, and logs that tempt a wrong answer. All are model-written."""
# ruff: noqa: E501

import textwrap

import pytest

from forkguard.diagnosis.logs.explanation import explain

STEPS = "step 11 loss 0.4\nstep 12 loss 0.3\nstep 13 loss 0.2\n"
GLOO = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/"
LOST, WAITED = (
    GLOO + "pair.cc:534] Connection closed by peer [10.0.0.2]:411",
    GLOO + "unbound_buffer.cc:81] Timed out waiting 1800000ms for recv operation to complete",
)
TIME_LIMIT = (
    "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02T09:00:00 DUE TO TIME LIMIT ***\n"
)
JAX_FORK = "RuntimeWarning: os.fork() was called. os.fork() is incompatible with multithreaded code, and JAX is multithreaded, so\n"


def on(rank, text, label="[rank{}]: "):
    return textwrap.indent(text, label.format(rank))


def task(rank, text):
    return on(rank, text, "{}: ")


def raised(error, file="/app/train.py"):
    return f'Traceback (most recent call last):\n  File "{file}", line 7, in go\n    x()\n{error}\n'


def torchrun(size, rank, code, first=0):
    others = (pid for pid in range(size) if pid != rank - first)
    return (
        "".join(
            f"api.py:900] Sending process {100 + pid} closing signal SIGTERM\n" for pid in others
        )
        + f"api.py:874] failed (exitcode: {code}) local_rank: {rank - first} (pid: 99) of binary\n"
        + "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n"
        + f"Root Cause (first observed failure):\n[0]:\n  rank      : {rank} (local_rank: "
        + f"{rank - first})\n  exitcode  : {code} (pid: 99)\n"
    )


def watchdog(rank, number=9, name="ALLREDUCE", size=8, in_group=None, group=None):
    own = rank if in_group is None else in_group
    text = (
        f"[E908 13:51:07.55 ProcessGroupNCCL.cpp:632] [Rank {own}] Watchdog caught collective "
        f"operation timeout: WorkNCCL(SeqNum={number}, OpType={name}, NumelIn={size}, NumelOut="
        f"{size}, Timeout(ms)=600000) ran for 600063 milliseconds before timing out.\n"
    )
    if group is not None:
        text += (
            f"[PG ID 1 PG GUID {group} Rank {own}]  failure detected by watchdog at work sequence "
            f"id: {number} PG status: last enqueued work: {number}, last completed work: 1\n"
        )
    return on(rank, text)


def dump_signal(rank, enqueued, completed):
    return on(
        rank,
        f"[PG ID 0 PG GUID 0(default_pg) Rank {rank}] Received a dump signal due to a collective "
        "timeout from  rank 0 and we will try our best to dump the debug info. Last enqueued NCCL "
        f"work: {enqueued}, last completed NCCL work: {completed}.This is most likely\n",
    )


def watchdogs(*ranks, **options):
    return "".join(watchdog(rank, **options) for rank in ranks)


def intel(*signals):
    return "".join(
        "=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES\n"
        f"=   RANK {rank} PID 41{rank} RUNNING AT n1\n=   KILLED BY SIGNAL: {number} (x)\n"
        for rank, number in enumerate(signals)
    )


OLD_WATCHDOG = (
    "[E ProcessGroupNCCL.cpp:587] [Rank {}] Watchdog caught collective operation timeout: "
    "WorkNCCL(OpType=BROADCAST, Timeout(ms)=1800000) ran for 1800 milliseconds before timing out.\n"
)
NCCL_ID = (
    "torch.distributed.DistBackendError: [{}] is setting up NCCL communicator and retrieving "
    "ncclUniqueId from [0] via c10d key-value store by key '0', but store->get('0') got error: {}"
)
WORKER = "RuntimeError: DataLoader worker (pid 71) is killed by signal: {}."

CASES = {
    "nccl: an old torch, with no labels": (
        "".join(map(OLD_WATCHDOG.format, (1, 2, 3))) + torchrun(4, 1, -6),
        "nccl-timeout [0]",
    ),
    "nccl: two silent ranks": (watchdogs(0, 1) + torchrun(4, 1, -6), "nccl-timeout []"),
    "nccl: one host's log of two": (
        "world size 8\n" + watchdogs(0, 1, 2) + torchrun(4, 1, -6),
        "nccl-timeout []",
    ),
    "nccl: the second host's log": (
        watchdogs(4, 5, 6) + torchrun(4, 5, -6, first=4),
        "nccl-timeout []",
    ),
    "nccl: the log ends before the launcher does": (
        "world size 3\n" + watchdogs(0, 1),
        "nccl-timeout []",
    ),
    "nccl: counters show who is behind": (
        watchdog(0) + dump_signal(1, 9, 8) + dump_signal(2, 8, 8) + dump_signal(3, 9, 8),
        "nccl-timeout [2]",
    ),
    "nccl: counters of another group than the hung one": (
        watchdog(2, in_group=0, group=5) + dump_signal(0, 3, 3) + dump_signal(1, 3, 3),
        "nccl-timeout []",
    ),
    "nccl: equal numbers in different groups": (
        watchdogs(0, 1, 2, group=1) + watchdog(3, name="BROADCAST", in_group=0, group=2),
        "nccl-timeout []",
    ),
    "nccl: all-to-all sizes differ by design": (
        watchdogs(0, 1, 2, name="ALLTOALL_BASE") + watchdog(3, name="ALLTOALL_BASE", size=5),
        "nccl-timeout []",
    ),
    "nccl: a size differs": (watchdogs(0, 1, 3) + watchdog(2, size=5), "collective-mismatch [2]"),
    "nccl: a tie": (watchdog(0) + watchdog(1, name="BROADCAST"), "collective-mismatch []"),
    "nccl: ranks that never joined": (
        watchdog(0)
        + "\t - To our best knowledge, ranks [2, 3] are the lagging ranks that caused\n",
        "nccl-timeout [2, 3]",
    ),
    "nccl: an exception came first": (
        on(2, raised("torch.OutOfMemoryError: CUDA out of memory"))
        + watchdogs(0, 1)
        + torchrun(3, 0, -6),
        "rank-exception [2]",
    ),
    "nccl: a waiter had caught an exception": (
        on(0, raised("OSError: retrying")) + watchdogs(0, 1) + torchrun(3, 0, -6),
        "nccl-timeout [2]",
    ),
    "nccl: the launcher kills the hung rank": (
        watchdogs(0, 1) + "srun: error: n1: tasks 0-1: Aborted\nsrun: Terminating StepId=1.0\n"
        "srun: error: n1: task 2: Killed\n",
        "nccl-timeout [2]",
    ),
    "nccl: a CUDA error in the watchdog": (
        on(1, "Process group watchdog thread terminated with exception: CUDA error: illegal\n")
        + torchrun(2, 1, -6),
        "rank-segfault [1]",
    ),
    "nccl: the store's key": (
        on(1, raised(NCCL_ID.format(1, "Socket Timeout"))),
        "store-timeout [0]",
    ),
    "nccl: the store's key in a group": (
        on(
            5,
            raised(
                NCCL_ID.format(1, "wait timeout after 600000ms, keys: /default_pg/0//3//cuda//0")
            ),
        ),
        "store-timeout []",
    ),
    "nccl: the store's host is gone": (
        on(1, raised(NCCL_ID.format(1, "Connection reset by peer"))),
        "mpi-peer-lost []",
    ),
    "store: a key of a group without rank 0": (
        on(
            4,
            raised(
                "torch.distributed.DistStoreError: wait timeout after 6ms, keys: /default_pg/0//1//cpu//0/2"
            ),
        ),
        "store-timeout []",
    ),
    "gloo: no labels": (raised(WAITED) * 2 + torchrun(3, 0, 1), "gloo-timeout []"),
    "gloo: an unlabelled exception among witnesses": (
        raised("KeyError: 3") + raised(LOST) + torchrun(2, 0, 1),
        "rank-exception []",
    ),
    "an unlabelled exception alone": (
        raised("KeyError: 3") + torchrun(2, 1, 1),
        "rank-exception [1]",
    ),
    "a witness wraps its error": (
        on(
            0,
            raised(LOST)
            + "\nThe above exception was the direct cause of\n"
            + raised("ValueError: x"),
        )
        + torchrun(3, 0, 1),
        "mpi-peer-lost []",
    ),
    "a rank waits for the others as it cleans up": (
        on(1, raised("KeyError: 3") + "\nDuring handling of the above\n" + raised(WAITED))
        + on(0, raised(WAITED)),
        "rank-exception [1]",
    ),
    "only torchrun's table, of an exit": (torchrun(4, 2, 1), "rank-exited-early []"),
    "only torchrun's table, of an abort": (torchrun(4, 2, -6), "rank-segfault []"),
    "only torchrun's table, of a crash": (torchrun(4, 6, -11, first=4), "rank-segfault [6]"),
    "torchrun restarts, and finishes": (
        on(1, raised("KeyError: 3")) + "failed (exitcode: 1) local_rank: 1 (pid: 5)\n" + STEPS,
        "None []",
    ),
    "torchrun restarts, and fails otherwise": (
        on(1, raised("KeyError: 3"))
        + "failed (exitcode: 1) local_rank: 1 (pid: 5)\n"
        + STEPS
        + torchrun(2, 0, -9),
        "rank-killed [0]",
    ),
    "accelerate's own traceback": (
        on(1, raised("KeyError: 3"))
        + raised(
            "subprocess.CalledProcessError: x", "/env/site-packages/accelerate/commands/launch.py"
        ),
        "rank-exception [1]",
    ),
    "DeepSpeed names the last command": (
        "Killing subprocess 5\n['python', '--local_rank=3'] exits with return code = -9\n",
        "rank-killed []",
    ),
    "Lightning": (
        "[rank: 3] Child process with PID 7 terminated with code -11. Forcefully terminating all "
        "other processes to avoid zombies\nKilled\n",
        "rank-segfault [3]",
    ),
    "torch.multiprocessing": (
        raised(
            "torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated with signal SIGKILL"
        ),
        "rank-killed [1]",
    ),
    "Intel MPI": (intel(9, 9, 11, 9), "rank-segfault [2]"),
    "Intel MPI, all killed": (intel(9, 9, 9), "rank-killed []"),
    "PALS": (
        "nid001: rank 12 died from signal 11 and dumped core\nnid002: rank 3 died from signal 15\n",
        "rank-segfault [12]",
    ),
    "a batch script's shell": (
        "/var/spool/slurm_script: line 12:  4242 Killed     python a.py\n",
        "rank-killed []",
    ),
    "a sentence is no shell": ("Killed 3 stale workers\nSegmentation fault rate: 0\n", "None []"),
    "an assertion": (
        "solver: mesh.c:12: refine: Assertion `n > 0' failed.\n"
        "mpirun noticed that process rank 5 with PID 0 on node n1 exited on signal 6 (Aborted).\n",
        "rank-segfault [5]",
    ),
    "UCX catches a crash": (
        task(3, "[n1:77:0:77] Caught signal 11 (Segmentation fault: address not mapped)\n"),
        "rank-segfault [3]",
    ),
    "MPICH truncates": (
        "Abort(203042319) on node 2 (rank 2 in comm 0): Fatal error in PMPI_Recv: Message truncated, error stack:\n",
        "mpi-error [2]",
    ),
    "MPICH loses a peer": (
        "Abort(1) on node 2 (rank 2 in comm 0): Fatal error in PMPI_Recv: Other MPI error, error stack:\n"
        "srun: error: n1: task 2: Exited with exit code 15\n",
        "mpi-error []",
    ),
    "an old Open MPI's garbage rank": (
        "*** reported by process [139,21474836480]\n*** MPI_ERR_TRUNCATE: message truncated\n",
        "mpi-error []",
    ),
    "EFA": (
        task(
            1,
            "NCCL WARN NET/OFI Request 0x7f completed with error. RC: 5. Error: Unresponsive receiver\n",
        )
        + "srun: error: n1: task 1: Exited with exit code 1\n",
        "fabric-error []",
    ),
    "a fabric error after a crash": (
        task(1, "ib_mlx5_log.c:171  Transport retry count exceeded on mlx5_0:1/IB (synd 0x15)\n")
        + "srun: error: n2: task 5: Segmentation fault\nsrun: error: n1: task 1: Aborted\n",
        "rank-segfault [5]",
    ),
    "a worker frees a CUDA tensor": (
        "terminate called after throwing an instance of 'c10::Error'\n  what():  CUDA error: initialization error\n"
        + on(1, raised(WORKER.format("Aborted"))),
        "cuda-after-fork [1]",
    ),
    "CUDA fails to start, with no worker": (
        raised("RuntimeError: CUDA error: initialization error"),
        "rank-exception []",
    ),
    "a bus error": (on(2, raised(WORKER.format("Bus error"))), "loader-shm [2]"),
    "a pool's worker dies": (
        on(1, raised("concurrent.futures.process.BrokenProcessPool: A process was terminated")),
        "loader-worker-killed [1]",
    ),
    "JAX of 2024": (
        task(
            0,
            "DEADLINE_EXCEEDED: Barrier timed out. Barrier_id: sync. Timed out task names:\n"
            "/job:jax_worker/replica:0/task:3\n/job:jax_worker/replica:0/task:12\n\nmore\nlines\n",
        ),
        "jax-coordination [3, 12]",
    ),
    "JAX's heartbeats": (
        "UNAVAILABLE: The following tasks are unhealthy (stopped sending heartbeats):\n2\nThe tasks\n",
        "jax-coordination [2]",
    ),
    "JAX's Shutdown barrier lists those that went on": (
        "Barrier timed out. Id: Shutdown::1::0. x\nSome timed out task names:\n1\n2\n\n",
        "jax-coordination []",
    ),
    "vLLM is idle": (
        "No available shared memory broadcast block found in 60 seconds.\n",
        "None []",
    ),
    "a fork warning, steps, and the time limit": (
        task(0, JAX_FORK + STEPS) + TIME_LIMIT,
        "time-limit []",
    ),
    "a fork warning just before the time limit": (
        task(0, "2026-01-02 08:59:30 epoch over\n" + JAX_FORK) + TIME_LIMIT,
        "time-limit []",
    ),
    "every rank forks, and the job hangs": (
        task(0, JAX_FORK) + task(1, JAX_FORK) + TIME_LIMIT,
        "fork-deadlock []",
    ),
    "the silent rank had forked": (
        on(2, JAX_FORK) + watchdogs(0, 1) + torchrun(3, 0, -6),
        "fork-deadlock [2]",
    ),
    "errors follow the time limit": (
        STEPS + TIME_LIMIT + on(1, raised("OSError: x")) + on(0, raised(LOST)),
        "time-limit []",
    ),
    "a loader times out after the fork": (
        on(1, JAX_FORK + raised("RuntimeError: DataLoader timed out after 60 seconds")),
        "fork-deadlock [1]",
    ),
    "a damaged rank": (torchrun(1, 9999999, -9, first=9999999), "rank-killed []"),
    "Python gives up": (
        "Fatal Python error: _enter_buffered_busy: could not\n",
        "rank-segfault []",
    ),
    "Hydra reports a rank that it killed after an exception": (
        on(1, raised("KeyError: 3"), "[{}] ")
        + "=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES\n=   PID 5 RUNNING AT n1\n=   EXIT CODE: 9\n",
        "rank-exception [1]",
    ),
    "gloo: a monitored barrier of a group": (
        "world size 8\n"
        + on(0, raised("RuntimeError: [Rank 0]: Rank 1 failed to pass monitoredBarrier in 6 ms")),
        "gloo-timeout []",
    ),
    "scancel": (
        STEPS + "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02T09:00:00 ***\n",
        "cancelled []",
    ),
    "a requeued job finishes": (
        TIME_LIMIT.replace("TIME LIMIT", "JOB REQUEUE") + STEPS + "training finished\n",
        "None []",
    ),
    "Kubernetes": ("    Reason:       OOMKilled\n    Exit Code:    137\n", "oom-kill []"),
    "srun reports the whole host": ("srun: error: n1: tasks 0-3: Out Of Memory\n", "oom-kill []"),
    "a worker dies as the launcher stops its rank": (
        on(2, raised("KeyError: 3"))
        + on(
            0,
            raised(WORKER.format("Terminated"))
            + raised("RuntimeError: DataLoader worker (pid(s) 71) exited unexpectedly"),
        )
        + torchrun(3, 2, 1),
        "rank-exception [2]",
    ),
    "srun's task is a torchrun": (
        "W0311 04:00:01 40900 torch/distributed/run.py:793] ***\nsrun: error: n1: task 1: Out Of Memory\n",
        "oom-kill []",
    ),
    "srun's task is a DeepSpeed": (
        raised("KeyError: 3")
        + "['x'] exits with return code = 1\nsrun: error: n1: task 1: Exited with exit code 1\n",
        "rank-exception []",
    ),
    "torch.multiprocessing names the raiser": (
        "-- Process 2 terminated with the following error:\n"
        + raised("KeyError: 3")
        + "srun: error: n1: task 0: Exited with exit code 1\n",
        "rank-exception [2]",
    ),
    "Lightning counts the second host's children from 1": (
        "Initializing distributed: GLOBAL_RANK: 7, MEMBER: 8/8\n"
        "[rank: 3] Child process with PID 7 terminated with code -9. Forcefully terminating all\n",
        "rank-killed []",
    ),
    "a label that is a local rank": (
        on(2, raised("KeyError: 3")) + torchrun(4, 10, 1, first=8),
        "rank-exception [10]",
    ),
    "the local size is not the job's": (
        "LOCAL_WORLD_SIZE=1\nfailed (exitcode: -9) local_rank: 0 (pid: 5)\n",
        "rank-killed []",
    ),
    "one traceback for four tasks": (
        raised("KeyError: 3") + "srun: error: n1: tasks 0-3: Exited with exit code 1\n",
        "rank-exception []",
    ),
    "a traceback for each task": (
        raised("KeyError: 3") * 2 + "srun: error: n1: tasks 0-1: Exited with exit code 1\n",
        "rank-exception [0, 1]",
    ),
    "an earlier step ran out of memory": (
        "Detected 1 oom_kill event in StepId=1.0.\nsrun: error: n1: task 0: Out Of Memory\n"
        + STEPS
        + on(2, raised("KeyError: 3")),
        "rank-exception [2]",
    ),
    "a requeue after a node's failure": (
        "srun: error: Node failure on n2\n"
        + TIME_LIMIT.replace("TIME LIMIT", "NODE FAILURE")
        + STEPS
        + on(2, raised("KeyError: 3")),
        "rank-exception [2]",
    ),
    "a script tries again": (torchrun(2, 1, -9) + STEPS + "Training completed.\n", "None []"),
    "standard output is pasted after standard error": (
        torchrun(2, 1, -9) + STEPS,
        "rank-killed [1]",
    ),
    "a script says done after its launcher failed": (
        torchrun(2, 1, -9) + "job finished\n",
        "rank-killed [1]",
    ),
    "DDP compares the models": (
        "".join(
            on(
                r,
                raised(
                    f"RuntimeError: DDP expects same model across all ranks, but Rank {r} has 9 params, while rank 0 has inconsistent 0 params."
                ),
            )
            for r in (1, 2, 3)
        ),
        "collective-mismatch [0]",
    ),
    "a thread's exception ends no rank": (
        on(1, "Exception in thread Sender:\n" + raised("OSError: x"))
        + watchdogs(0, 1)
        + torchrun(3, 0, -6),
        "nccl-timeout [2]",
    ),
    "noise after the finish": (
        STEPS
        + "Training completed.\n"
        + raised(WORKER.format("Aborted"), "/env/site-packages/torch/a.py"),
        "None []",
    ),
    "the job's own code fails after its training": (
        STEPS + "Training completed.\n" + raised("KeyError: 3"),
        "rank-exception []",
    ),
    "split: steps until the time limit": (
        {"job.err": task(1, raised("OSError: x") + JAX_FORK) + TIME_LIMIT, "job.out": STEPS},
        "time-limit []",
    ),
    "split: the steps stop hours before it": (
        {
            "job.err": task(1, raised("OSError: x")) + TIME_LIMIT,
            "job.out": on(0, STEPS, "2026-01-02 01:00:00 "),
        },
        "rank-exception [1]",
    ),
    "split: the job finishes": (
        {"job.err": task(1, raised("OSError: x")), "job.out": STEPS + "training finished\n"},
        "None []",
    ),
    "split: an earlier attempt": (
        {
            "attempt_0/1/stderr.log": on(1, raised("OSError: x")),
            "attempt_1/0/stderr.log": on(0, raised("KeyError: 3")),
        },
        "rank-exception [0]",
    ),
    "a caught exception": (on(1, raised("OSError: x")) + on(0, STEPS), "None []"),
}


@pytest.mark.parametrize(("log", "expected"), CASES.values(), ids=CASES)
def test_ending(tmp_path, log, expected):
    for name, text in (log if isinstance(log, dict) else {"job.log": log}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    ending = explain([str(tmp_path)]).ending
    assert f"{ending and ending.kind} {list(ending.ranks) if ending else []}" == expected


def test_with_no_culprit_it_says_who_it_is_not_and_what_would_tell(tmp_path):
    (tmp_path / "job.log").write_text(watchdogs(0, 1) + torchrun(4, 1, -6))
    ending = explain([str(tmp_path / "job.log")]).ending
    assert ending.witnesses == (0, 1) and "--stall-after" in ending.next_step
    assert "Not to blame: ranks 0, 1" in ending.advice.why[1]
    assert any("No timeout from ranks 2, 3" in line for line in ending.advice.why)


def test_the_silent_rank_is_found_in_a_log_that_is_sampled(tmp_path):
    stack = "frame #0: c10::Error::Error(c10::SourceLocation, std::string) + 0x96\n" * 80
    log = "".join(watchdog(rank) + stack for rank in range(1024) if rank != 900)
    (tmp_path / "job.log").write_text(f"world size 1024\n{log}srun: error: n1: task 1: Aborted\n")
    explanation = explain([str(tmp_path / "job.log")])
    assert (explanation.ending.ranks, explanation.counts_are_exact) == ((900,), False)


def test_a_sample_of_the_witnesses_proves_no_silence(tmp_path):
    size = 20_000
    log = f"world size {size}\n" + watchdogs(*range(1, size)) + "srun: error: n1: task 1: Aborted\n"
    (tmp_path / "job.log").write_text(log)
    ending = explain([str(tmp_path / "job.log")]).ending
    assert (ending.kind, ending.ranks) == ("nccl-timeout", ())
    assert not any("No timeout from" in line for line in ending.advice.why)
