"""Real jobs that hang, on Open MPI, MPICH and gloo."""

import re
import subprocess

import pytest
from support import (
    FORKGUARD,
    HEALTHY_MPI,
    JOBS,
    PYTHON,
    line_of,
    place,
    processes_in_session,
    stall_guard,
    stall_of,
    wait_until,
    where,
)
from support.hung_jobs import start_logged, write_job
from support.stall_jobs import (
    ENVIRONMENT,
    causes,
    ended_stall,
    has_data_lines,
    launch,
    on,
    stall_script,
    waiting,
)

STALLS = JOBS / "stalls.py"


def hang(sandbox, framework, *words, ranks=2, env=None):
    stack, launcher = launch(framework, ranks)
    return ended_stall(sandbox, *launcher, *words, stack=stack, env=env)


def states(stall):
    return [(entry["ranks"], entry["state"]) for entry in stall["missing"]]


@pytest.mark.mpi
def test_without_forkguard_the_job_hangs_with_no_message(sandbox):
    job = sandbox.start("mpirun", "-n", 2, PYTHON, JOBS / "stall_mpi.py", env=HEALTHY_MPI)
    with pytest.raises(subprocess.TimeoutExpired) as timeout:
        job.communicate(timeout=4)
    assert not timeout.value.stderr


@pytest.mark.parametrize("framework", [on("mpi"), on("horovod")])
def test_worker_deadlocked_on_an_inherited_lock(sandbox, framework):
    job = JOBS / "stall_mpi.py"
    stack, launcher = launch(framework, 4)
    process = sandbox.start(*stack, *stall_guard(sandbox), *launcher, job, env=ENVIRONMENT)
    stderr = process.communicate(timeout=120)[1]
    assert process.returncode == 124
    assert processes_in_session(process.pid) == []

    stall = stall_of(sandbox.report()["findings"])
    assert (stall["ranks"], where(stall)) == ([1], place(job))
    assert waiting(stall) == [([0, 2, 3], "allreduce", place(job, ".allreduce("))]
    (child,) = [stack for stack in stall["stacks"] if stack["role"] == "child"]
    assert child["where"]["function"] == "write_checkpoint"
    assert child["native_stack"]
    assert stall["missing"][0]["cause"] == "fork-deadlock"
    assert f"waiting for worker {child['processes'][0]['pid']}, which waits at" in stderr
    assert "held the lock at the fork" in stderr
    assert f"was forked at {job}:{line_of(job, 'writer.start')}" in stderr


@pytest.mark.horovod
def test_horovod_rank_waits_for_a_batch(sandbox):
    job = JOBS / "stall_horovod.py"
    stall = hang(sandbox, "horovod", job, ranks=3)
    assert (stall["ranks"], where(stall)) == ([1], place(job))
    assert states(stall) == [([1], "stuck")]
    assert waiting(stall) == [([0, 2], "allgather", place(job, "hvd.allgather"))]


@pytest.mark.horovod
def test_horovod_rank_restarts_itself(sandbox):
    job = JOBS / "restart_horovod.py"
    stall = hang(sandbox, "horovod", job)
    assert (stall["ranks"], where(stall)) == ([1], place(job))
    assert stall["missing"][0]["cause"] == "restarted"
    first = sandbox.report()["findings"][0]
    assert (first["problem"], first["ranks"], where(first)) == (
        "exec-after-mpi-init",
        [1],
        place(job),
    )


@pytest.mark.mpi
def test_worker_killed_by_a_signal(sandbox):
    stall = hang(sandbox, "mpi", STALLS, "mpi", "killed_worker")
    assert (stall["ranks"], where(stall)) == ([1], place(STALLS, "killed_worker here"))
    evidence = " ".join(stall["evidence"])
    assert "SIGKILL has killed worker" in evidence
    assert f"forked at {STALLS}:{line_of(STALLS, 'pool made')}" in evidence


@pytest.mark.mpi
def test_rank_leaves_its_loop_early(sandbox):
    stall = hang(sandbox, "mpi", STALLS, "mpi", "early", ranks=3, env={"CULPRIT": 0})
    assert states(stall) == [([0], "exited-early")]
    assert where(stall) == place(STALLS, "mpi reduces")
    assert "MPI_Finalize" in " ".join(stall["evidence"])


@pytest.mark.parametrize("framework", [on("mpi"), on("torch"), on("horovod")])
def test_mismatched_collectives(sandbox, framework):
    stall = hang(sandbox, framework, STALLS, framework, "other_collective", ranks=3)
    assert states(stall) == [([1], "different-collective")]
    assert where(stall) == place(STALLS, f"{framework} differs")
    assert [(ranks, at) for ranks, _, at in waiting(stall)] == [
        ([0, 2], place(STALLS, f"{framework} reduces"))
    ]


@pytest.mark.mpi
def test_same_collective_on_another_communicator(sandbox):
    stall = hang(sandbox, "mpi", STALLS, "mpi", "other_communicator", ranks=3)
    assert states(stall) == [([1], "different-communicator")]


@pytest.mark.mpi
def test_receive_that_nobody_sends_to(sandbox):
    stall = hang(sandbox, "mpi", STALLS, "mpi", "receive", ranks=3)
    assert (stall["ranks"], where(stall)) == ([1], place(STALLS, "receive here"))


@pytest.mark.mpi
def test_rank_spins_in_c_with_the_gil(sandbox):
    stall = hang(sandbox, "mpi", STALLS, "mpi", "spin")
    assert (stall["ranks"], where(stall)) == ([1], place(STALLS, "spin here"))
    assert stall["missing"][0]["cause"] == "endless-spin"
    assert stall["stacks"][0]["native_stack"][0]["symbol"] == "pthread_spin_lock"


@pytest.mark.mpi
def test_rank_frozen_by_a_signal(sandbox):
    stall = hang(sandbox, "mpi", STALLS, "mpi", "stopped")
    assert (stall["ranks"], where(stall)) == ([1], place(STALLS, "stopped here"))
    assert stall["missing"][0]["cause"] == "stopped"


@pytest.mark.mpi
def test_job_keeps_running_after_a_rank_died(sandbox):
    stall = hang(sandbox, "mpi", STALLS, "mpi", "vanish", env={"OMPI_MCA_orte_enable_recovery": 1})
    assert states(stall) == [([1], "dead")]


@pytest.mark.mpi
def test_job_hangs_in_no_call_after_a_rank_aborted_at_a_fork(sandbox, efa):
    job = stall_script(
        sandbox,
        """
        import threading
        from mpi4py import MPI
        start_fabric()
        MPI.COMM_WORLD.Barrier()
        stall_limit.apply()
        if MPI.COMM_WORLD.rank == 1:
            reap(os.fork())  # blame
        threading.Event().wait()
    """,
    )
    launcher = ["mpirun", "--mca", "orte_enable_recovery", 1, "-n", 2, PYTHON, job]
    process, output = start_logged(sandbox, *efa, *stall_guard(sandbox), *launcher)
    wait_until(lambda: "rank 1 died" in output())
    stall = stall_of(sandbox.report()["findings"])
    assert (states(stall), where(stall)) == ([([1], "dead")], place(job))
    assert (stall["outcome"], process.poll()) == ("open", None)  # Rank 0 waits for nobody.


@pytest.mark.mpi
@pytest.mark.parametrize("way", ["checkpoint", "nap"])
def test_long_checkpoint_is_slow_and_then_cleared(sandbox, way):
    command = ["mpirun", "-n", 2, PYTHON, STALLS, "mpi", way]
    result = sandbox.run(*stall_guard(sandbox), *command, env={**ENVIRONMENT, "CULPRIT": 0})
    assert (result.returncode, result.stdout.count("finished")) == (0, 2)
    assert result.stderr.index("warning: rank 0 is slow") < result.stderr.rindex("cleared")
    findings = sandbox.report()["findings"]
    assert {(found["severity"], found["cleared"]) for found in findings} == {("warning", True)}
    assert [([0], "slow")] in [states(found) for found in findings]
    assert sandbox.run(FORKGUARD, "report", sandbox.out).returncode == 0


@pytest.mark.mpi
def test_ranks_that_all_compute_for_long_get_no_finding(sandbox):
    command = ["mpirun", "-n", 2, PYTHON, STALLS, "mpi", "all_compute"]
    result = sandbox.run(*stall_guard(sandbox, limit=2), *command, env=ENVIRONMENT)
    assert (result.returncode, result.stderr) == (0, "")
    assert sandbox.report()["findings"] == []


@pytest.mark.mpi
def test_listening_thread_is_no_stall(sandbox):
    job = stall_script(
        sandbox,
        """
        import threading, time
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        listener = threading.Thread(target=world.recv)
        world.Barrier()
        stall_limit.apply()
        listener.start()
        end = time.monotonic() + 4
        while time.monotonic() < end:
            time.sleep(0.1)
        stall_limit.lift()
        world.send(None, 1 - world.rank)
        listener.join()
    """,
    )
    command = ["mpirun", "-n", 2, PYTHON, job]
    assert sandbox.run(*stall_guard(sandbox, limit=2), *command, env=ENVIRONMENT).returncode == 0
    assert sandbox.report()["findings"] == []


@pytest.mark.mpi
def test_rank_never_gets_to_init(sandbox):
    job = sandbox.script("""
        import threading, time
        if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
            os.mkdir("started")
            threading.Event().wait()  # blame
        while not os.path.exists("started"):
            time.sleep(0.05)
        from mpi4py import MPI
    """)
    stall = hang(sandbox, "mpi", job)
    assert (stall["ranks"], where(stall)) == ([1], place(job))
    assert waiting(stall) == [([0], "MPI_Init", place(job, "import MPI"))]


@pytest.mark.mpi
def test_rank_is_still_a_shell(sandbox):
    script = f'[ "$OMPI_COMM_WORLD_RANK" = 0 ] || sleep 100; {PYTHON} -c "from mpi4py import MPI"'
    result = sandbox.run(
        *stall_guard(sandbox), "mpirun", "-n", 2, "sh", "-c", script, env=ENVIRONMENT
    )
    stall = stall_of(sandbox.report()["findings"])
    assert (result.returncode, stall["ranks"]) == (124, [1])
    assert [stack["program"] for stack in stall["stacks"]] == ["sh", "sleep"]


@pytest.mark.mpi
def test_rank_never_gets_to_shutdown(sandbox):
    job = stall_script(
        sandbox,
        """
        import threading
        from mpi4py import MPI
        MPI.COMM_WORLD.Barrier()
        stall_limit.apply()
        if MPI.COMM_WORLD.rank == 1:
            threading.Event().wait()  # blame
    """,
    )
    stall = hang(sandbox, "mpi", job)
    assert (states(stall), where(stall)) == ([([1], "stuck")], place(job))
    assert stall["waiting"][0]["call"] == "MPI_Finalize"


@pytest.mark.torch
def test_distributed_data_parallel_waits_for_a_stuck_loader(sandbox):
    job = stall_script(
        sandbox,
        """
        import threading, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()

        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 8
            def __getitem__(self, index):
                if rank == 1 and index == 4:
                    threading.Event().wait()  # the worker
                return torch.ones(2)

        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        for step, batch in enumerate(torch.utils.data.DataLoader(Data(), num_workers=2)):  # blame
            model(batch).sum().backward()  # the others
            if step == 3:
                stall_limit.apply()
    """,
    )
    stall = hang(sandbox, "torch", job)
    assert (stall["ranks"], where(stall)) == ([1], place(job))
    assert waiting(stall) == [([0], "DDP's allreduce", place(job, "the others"))]
    assert f"job.py:{line_of(job, 'the worker')}." in stall["evidence"][1]


@pytest.mark.torch
def test_ranks_that_torch_spawned(sandbox):
    job = sandbox.script("""
        import threading, time, torch, torch.distributed as dist
        def main(rank):
            os.mkdir(f"started-{rank}")
            while not os.path.exists(f"started-{1 - rank}"):
                time.sleep(0.05)
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            if rank == 1:
                threading.Event().wait()  # blame
            dist.barrier()
        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, nprocs=2)
    """)
    result = sandbox.run(*stall_guard(sandbox, limit=3), PYTHON, job, env=ENVIRONMENT)
    stall = stall_of(sandbox.report()["findings"])
    assert (result.returncode, stall["ranks"], where(stall)) == (124, [1], place(job))


def inside_the_launcher(sandbox, **variables):
    command = [*stall_guard(sandbox), "env", *map("=".join, variables.items()), PYTHON, STALLS]
    result = sandbox.run("mpirun", "-n", 2, *command, "mpi", "blocked", env=ENVIRONMENT)
    assert result.returncode == 124
    assert f"stalls.py:{line_of(STALLS, 'blocked here')} in blocked" in result.stderr
    stall = stall_of(sandbox.report()["findings"])
    assert (stall["ranks"], where(stall)) == ([1], place(STALLS, "blocked here"))
    return result.stderr


@pytest.mark.mpi
def test_inside_the_launcher_one_process_prints_one_report_without_a_fork(sandbox):
    log = inside_the_launcher(sandbox)
    assert log.count("rank 1 is stuck, and the others wait") == 1
    assert not has_data_lines(log)
    assert sandbox.report()["forks"] == []


@pytest.mark.mpi
def test_if_the_reporter_fails_each_rank_prints_its_part(sandbox):
    log = inside_the_launcher(sandbox, FORKGUARD_REPORTER="/bin/false")
    for line in (
        r"0]: has waited \d+ s for other ranks in MPI_Allreduce \(stall; rank 0, .*\), waiting",
        r"1]: rank 0 is waiting for other ranks; this rank is idle \(stall; rank 1, .*\), missing",
        r"0]: ending the job because of --kill-on-stall \(stall; rank 0, .*\), ended",
    ):
        assert re.search(rf"^forkguard\[{line}$", log, re.M)


@pytest.mark.mpi
def test_rank_that_raised_is_given_with_its_exception(sandbox):
    stall = hang(sandbox, "mpi", STALLS, "mpi", "raises")
    assert (causes(stall), where(stall)) == ([([1], "raised")], place(STALLS, "raises here"))
    assert "raised KeyError" in stall["evidence"][1]


@pytest.mark.mpi
def test_install_watches_too(sandbox):
    job = sandbox.script(f"""
        import threading, forkguard
        from mpi4py import MPI
        forkguard.install(out={str(sandbox.out)!r}, stall_after=3600)
        MPI.COMM_WORLD.Barrier()
        forkguard.install(out={str(sandbox.out)!r}, stall_after=1, kill_on_stall=True)
        if MPI.COMM_WORLD.rank == 1:
            threading.Event().wait()  # blame
        MPI.COMM_WORLD.Barrier()
    """)
    assert sandbox.run("mpirun", "-n", 2, PYTHON, job, env=ENVIRONMENT).returncode == 124
    stall = stall_of(sandbox.report()["findings"])
    assert (stall["ranks"], where(stall)) == ([1], place(job))


@pytest.mark.mpi
def test_worker_of_the_fork_server_counts_as_a_child(sandbox):
    job = stall_script(
        sandbox,
        """
        import multiprocessing, threading, time
        from mpi4py import MPI
        def work():
            os.mkdir("started")
            threading.Event().wait()  # the worker
        if MPI.COMM_WORLD.rank == 1:
            worker = multiprocessing.get_context("fork").Process(target=work)
            worker.start()
            while not os.path.exists("started"):
                time.sleep(0.05)
        MPI.COMM_WORLD.Barrier()
        stall_limit.apply()
        if MPI.COMM_WORLD.rank == 1:
            worker.join()  # blame
        MPI.COMM_WORLD.Barrier()
    """,
    )
    stall = hang(sandbox, "mpi", job, env={"FORKGUARD_WORKERS": "server"})
    assert (stall["ranks"], where(stall)) == ([1], place(job))
    (child,) = [stack for stack in stall["stacks"] if stack["role"] == "child"]
    assert where(child) == place(job, "the worker")
    assert f"waiting for worker {child['processes'][0]['pid']}" in stall["evidence"][1]


@pytest.mark.long
def test_process_that_waits_for_a_deadlocked_child_is_ended_with_no_rank(sandbox):
    job = write_job(sandbox, "job", "in_child(held_by_a_thread(threading.Lock()).acquire)")
    result = sandbox.run(*stall_guard(sandbox, limit=2), PYTHON, job)
    assert (result.returncode, "fork-deadlock" in result.stderr) == (124, True)
