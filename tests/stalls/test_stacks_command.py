"""forkguard stacks, on running jobs."""

import json

import pytest
from support import (
    FORKGUARD,
    HEALTHY_MPI,
    PYTHON,
    line_of,
    place,
    two_hosts,
    validate,
    wait_until,
    where,
)

JOB = """
    import multiprocessing, time
    from mpi4py import MPI
    world = MPI.COMM_WORLD

    def work():
        open("ready", "w").close()
        while not os.path.exists("go"): time.sleep(0.05)  # the worker

    world.Barrier()
    if world.rank == 1:
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()  # rank 1
    world.Barrier()  # the others
    print("finished")
"""


def places(document):
    validate(document, "stacks")
    return {
        (stack["role"], tuple(stack["ranks"]), where(stack))
        for stack in document["stacks"]
        if stack["where"] and not stack["thread"]
    }


def expected(job):
    return {
        ("rank", (1,), place(job, "# rank 1")),
        ("rank", (0, 2), place(job, "the others")),
        ("child", (1,), place(job, "the worker")),
    }


@pytest.mark.mpi
@pytest.mark.parametrize("flags", [[], ["--watch"], ["--stall-after", "600"]])
def test_stacks_merges_the_ranks_and_leaves_the_job_alone(sandbox, flags):
    job = sandbox.script(JOB)
    command = [FORKGUARD, "run", *flags, "mpirun", "-n", 3, PYTHON, job]
    process = sandbox.start(*command, env=HEALTHY_MPI)
    wait_until((sandbox.directory / "ready").exists, 120)

    def stacks():
        return json.loads(sandbox.run(FORKGUARD, "stacks", "--format", "json").stdout)

    wait_until(lambda: places(stacks()) == expected(job), 60)
    document = stacks()
    assert places(document) == expected(job)
    assert (document["ranks"], document["world_size"], document["notes"]) == ([0, 1, 2], 3, [])
    text = sandbox.run(FORKGUARD, "stacks").stdout
    assert "\nranks 0, 2: " in text
    assert "worker.join()" in text

    (sandbox.directory / "go").touch()
    stdout, stderr = process.communicate(timeout=60)
    assert (process.returncode, stdout.count("finished"), stderr) == (0, 3, "")
    assert sandbox.report(*sandbox.default_runs.glob("2*"))["findings"] == []
    after = sandbox.run(FORKGUARD, "stacks")
    assert after.returncode == 2
    assert "no running process" in after.stderr


@pytest.mark.mpi
@pytest.mark.namespaces
@pytest.mark.parametrize("flag", ["--watch", ""])
def test_stacks_of_another_host_need_the_flag_and_say_so(sandbox, flag):
    job = sandbox.script(JOB)
    last_to_arrive = line_of(job, "# rank 1" if flag else "the others")
    script = f"""
        {FORKGUARD} run {flag} --out records mpirun -H node1,node2,node1 --map-by node -n 3 \
            {PYTHON} {job} >/dev/null &
        while [ ! -e ready ]; do sleep 0.1; done
        until {FORKGUARD} stacks records >text &&
            grep -q '^ranks 0, 2: ' text && grep -q 'job.py:{last_to_arrive} ' text; do :; done
        {FORKGUARD} stacks records --format json
        touch go; wait $!
    """
    result = sandbox.run(*two_hosts(), "sh", "-ec", script, env=HEALTHY_MPI)
    document = json.loads(result.stdout)
    assert result.returncode == 0
    if flag:
        assert places(document) == expected(job)
    else:
        assert document["ranks"] == [0, 2]
        assert "Cannot reach rank 1 from this host" in document["notes"][0]
        assert "--watch" in document["notes"][0]


def test_directory_without_records(sandbox):
    result = sandbox.run(FORKGUARD, "stacks", sandbox.directory)
    assert result.returncode == 2
    assert "there are no records" in result.stderr
