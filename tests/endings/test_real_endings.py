"""Real jobs fail. The records and the log must give one account, and it must be the true one."""

import json
import os
import re
import signal

import pytest
from support import (
    FORKGUARD,
    HEALTHY_MPI,
    JOBS,
    PYTHON,
    cuda_stack,
    ml_stack,
    place,
    python,
    slurm,
    validate,
    where,
)
from support.stall_jobs import ENVIRONMENT, TORCHRUN, compile_mpi, launch, on

TORCH_JOB = JOBS / "failing_torch_job.py"


def explained(sandbox, result):
    """By the job's own output, without the account that `run` has printed."""
    log = re.sub(r"(?m)^forkguard: .*\n", "", result.stdout + result.stderr)
    (sandbox.directory / "job.log").write_text(log)
    document = json.loads(sandbox.run(FORKGUARD, "explain", "--format=json", "job.log").stdout)
    validate(document, "explain")
    return document["ended_by"]


def verdict(ending):
    return ending["kind"], ending["ranks"]


def run_torch_job(sandbox, how, *before, **variables):
    command = *launch("torch", 3)[1], TORCH_JOB, how
    return sandbox.guard(*command, stack=before, env={**ENVIRONMENT, **variables})


@pytest.mark.torch
@pytest.mark.parametrize(
    ("how", "kind"),
    [
        ("raises", "rank-exception"),
        ("raises-and-lingers", "rank-exception"),
        ("catches-and-exits", "rank-exception"),
        ("killed", "rank-killed"),
        ("segfaults", "rank-segfault"),
        ("worker-killed", "loader-worker-killed"),
        ("sleeps", "gloo-timeout"),
        ("misses-barrier", "gloo-timeout"),
        ("skips-group", "store-timeout"),
        ("finishes", "rank-exited-early"),
        ("mismatches", "collective-mismatch"),
    ],
)
def test_torchrun(sandbox, how, kind):
    debug = "DETAIL" if how == "mismatches" else "OFF"
    result = run_torch_job(sandbox, how, TORCH_DISTRIBUTED_DEBUG=debug)
    recorded, logged = sandbox.report()["ended_by"], explained(sandbox, result)
    assert verdict(recorded) == (kind, [1])
    # torchrun may end a witness before it prints, and the log then names no rank.
    is_sure = logged["ranks"] or len(logged["witnesses"]) == 2
    assert verdict(logged) == (kind, [1]) or (kind.endswith(("early", "out")) and not is_sure)
    assert f"forkguard: cause: {recorded['summary']} ({kind}; rank 1)" in result.stderr
    assert "No findings" not in result.stderr
    if kind == "rank-exception":
        assert where(recorded) == where(logged) == place(TORCH_JOB)
        assert not any(b"swordfish" in file.read_bytes() for file in sandbox.out.glob("*.jsonl"))


@pytest.mark.torch
def test_only_the_records_tell_an_exit_with_1_from_a_witness(sandbox):
    result = run_torch_job(sandbox, "exits")
    assert verdict(sandbox.report()["ended_by"]) == ("rank-exited-early", [1])
    assert explained(sandbox, result)["ranks"] == []
    with_ours = sandbox.run(FORKGUARD, "explain", "-", stdin_text=result.stderr).stdout
    assert "rank 1 exited with status 1 (rank-exited-early; rank 1)" in with_ours


@pytest.mark.torch
@pytest.mark.namespaces
def test_shared_memory_runs_out(sandbox):
    small = sandbox.in_mount_namespace("mount -t tmpfs -o size=4m tmpfs /dev/shm")
    result = run_torch_job(sandbox, "no-shm", *small)
    assert verdict(sandbox.report()["ended_by"]) == ("loader-shm", [1])
    assert verdict(explained(sandbox, result)) == ("loader-shm", [1])


@pytest.mark.parametrize("library", [on("mpi"), on("horovod")])
@pytest.mark.parametrize(
    ("how", "kind"),
    [("segfaults", "rank-segfault"), ("killed", "rank-killed"), ("exits", "rank-exited-early")],
)
def test_mpi(sandbox, library, how, kind):
    program = compile_mpi(sandbox, library, "failing_mpi.c")
    stack, launcher = launch(library, 3)
    result = sandbox.guard(*launcher[:-1], program, how, stack=stack, env=HEALTHY_MPI)
    assert verdict(sandbox.report()["ended_by"]) == (kind, [1])
    ending = explained(sandbox, result)
    if library == "mpi":
        assert verdict(ending) == (kind, [1])
    else:  # MPICH's launcher names no rank, and may say nothing of an exit.
        assert how == "exits" or verdict(ending) == (kind, [])


@pytest.mark.parametrize("library", [on("mpi"), on("horovod")])
@pytest.mark.parametrize("how", ["truncates", "aborts"])
def test_mpi_errors(sandbox, library, how):
    program = compile_mpi(sandbox, library, "failing_mpi.c")
    stack, launcher = launch(library, 3)
    # Open MPI 4.1 can lose a message that a dying rank sends to mpirun.
    for _ in range(5):
        result = sandbox.guard(*launcher[:-1], program, how, stack=stack, env=HEALTHY_MPI)
        if "MPI_" in result.stderr:
            break
    assert verdict(explained(sandbox, result)) == ("mpi-error", [1])
    assert sandbox.report()["ended_by"]["ranks"] in ([1], [])


@pytest.mark.mpi
def test_a_rank_that_skips_finalize(sandbox):
    program = compile_mpi(sandbox, "mpi", "failing_mpi.c")
    result = sandbox.guard("mpirun", "-n", 3, program, "finishes", env=HEALTHY_MPI)
    assert verdict(sandbox.report()["ended_by"]) == ("rank-exited-early", [1])
    assert verdict(explained(sandbox, result)) == ("rank-exited-early", [1])


@pytest.mark.mpi
def test_a_rank_under_a_script_inside_the_launcher(sandbox):
    job = sandbox.write(
        "job.py",
        """
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 1:
            raise ValueError  # blame
        MPI.COMM_WORLD.barrier()
        """,
    )
    script = f"{PYTHON} -c 'import nothing' 2>&-; {PYTHON} -m mpi4py {job}; exit $?"
    sandbox.run("mpirun", "-n", 2, *sandbox.guarded(), "sh", "-c", script, env=HEALTHY_MPI)
    ending = sandbox.report()["ended_by"]
    assert (*verdict(ending), where(ending)) == ("rank-exception", [1], place(job))


@pytest.mark.mpi
def test_a_job_that_is_stopped_blames_no_rank(sandbox):
    job = "import os, time; print(os.getpid(), flush=True); time.sleep(60)"
    process = sandbox.start(
        *sandbox.guarded(), "mpirun", "-n", 2, PYTHON, "-c", job, env=HEALTHY_MPI
    )
    assert process.stdout.readline() and process.stdout.readline()
    assert sandbox.report()["ended_by"] is None
    os.kill(process.pid, signal.SIGTERM)
    assert "forkguard" not in process.communicate(timeout=60)[1]
    assert verdict(sandbox.report()["ended_by"]) == ("cancelled", [])


def under_slurm(sandbox, number, *options):
    job = sandbox.write(
        "job.py",
        f"""
        import os, time
        if os.environ["SLURM_PROCID"] == "1":
            time.sleep(1)
            os.kill(os.getpid(), {int(number)})
        time.sleep(4)
        """,
    )
    return sandbox.guard("srun", "-l", "-n", 2, *options, PYTHON, job, stack=slurm())


@pytest.mark.slurm
@pytest.mark.namespaces
def test_sruns_status_shows_a_crash(sandbox):
    result = under_slurm(sandbox, signal.SIGSEGV)
    assert verdict(sandbox.report()["ended_by"]) in [("rank-segfault", r) for r in ([], [1])]
    assert verdict(explained(sandbox, result)) == ("rank-segfault", [1])


@pytest.mark.slurm
@pytest.mark.namespaces
def test_under_srun_the_records_cannot_tell_who_was_killed_first(sandbox):
    result = under_slurm(sandbox, signal.SIGKILL, "--kill-on-bad-exit")
    assert verdict(sandbox.report()["ended_by"]) == ("rank-killed", [])
    assert "No record shows how ranks 0, 1 ended" in result.stderr
    assert verdict(explained(sandbox, result)) == ("rank-killed", [1])


@pytest.mark.slurm
@pytest.mark.namespaces
def test_slurms_memory_limit(sandbox):
    accounting = "Type=jobacct_gather/linux", "Frequency=1", "Params=OverMemoryKill"
    cluster = slurm(
        *(f"JobAcctGather{line}" for line in accounting), "SelectTypeParameters=CR_CPU_Memory"
    )
    code = "import time; held = b'x' * (200 << 20); time.sleep(60)"
    result = sandbox.run(*cluster, "srun", "-l", "-n", 2, "--mem=100", PYTHON, "-c", code)
    assert verdict(explained(sandbox, result)) == ("oom-kill", [])


@pytest.mark.slurm
@pytest.mark.namespaces
def test_a_node_goes_down(sandbox):
    fail = "scontrol update nodename=$SLURMD_NODENAME state=down reason=test; sleep 60"
    ending = explained(sandbox, sandbox.run(*slurm(), "srun", "sh", "-c", fail))
    assert verdict(ending) == ("node-failure", [])
    assert os.uname().nodename.partition(".")[0] in ending["summary"]


@pytest.mark.ml
def test_a_jax_process_misses_a_barrier(sandbox):
    job = sandbox.write(
        "job.py",
        """
        import os, time, jax
        rank, address = int(os.environ["RANK"]), f"127.0.0.1:{int(os.environ['MASTER_PORT']) + 1}"
        options = {"coordinator_bind_address": address, "shutdown_timeout_seconds": 1}
        jax.distributed.initialize(address, 2, rank, **options)
        if rank == 1:
            time.sleep(60)
        jax._src.distributed.global_state.client.wait_at_barrier("restored", 1000)
        """,
    )
    command = "python", *TORCHRUN, "--nproc-per-node", 2, job
    result = sandbox.guard(*command, stack=ml_stack(), env=ENVIRONMENT)
    assert verdict(explained(sandbox, result)) == ("jax-coordination", [1])
    assert verdict(sandbox.report()["ended_by"]) == ("jax-coordination", [1])


@pytest.mark.pythons
def test_ctrl_c_after_a_fork_warning(sandbox):
    job = sandbox.write(
        "job.py",
        """
        import os, signal, threading, time
        lock = threading.Lock()
        lock.acquire()
        threading.Thread(target=time.sleep, args=[60], daemon=True).start()
        if not os.fork():
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            os.killpg(0, signal.SIGINT) if not lock.acquire(timeout=1) else os._exit(0)
        os.wait()
        """,
    )
    assert verdict(explained(sandbox, sandbox.run(python("3.12"), job))) == ("fork-deadlock", [])


@pytest.mark.cuda
def test_cuda_in_a_forked_worker(sandbox):
    job = sandbox.write(
        "job.py",
        """
        import torch
        torch.ones(1).cuda()
        def collate(_):
            return torch.ones(1).cuda()  # blame
        list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=collate))
        """,
    )
    ending = explained(sandbox, sandbox.guard("python", job, stack=cuda_stack()))
    assert (ending["kind"], where(ending)) == ("cuda-after-fork", place(job))
    assert sandbox.report()["ended_by"]["problem"] == "cuda-after-fork"
