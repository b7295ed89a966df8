"""`forkguard run LAUNCHER ...` with the real launchers, on two hosts."""

import stat

import pytest
from support import (
    FORKGUARD,
    HEALTHY_MPI,
    OUR_HEADLINE,
    PACKAGE,
    PYTHON,
    horovod_stack,
    place,
    two_hosts,
    where,
)

pytestmark = [pytest.mark.mpi, pytest.mark.namespaces]

MPIRUN = ["mpirun", "-H", "node1,node2"]
MPIEXEC = ["mpiexec", "-hosts", "node1,node2", "-n", "2"]
HOROVOD = ["-np", "2", "-H", "node1:1,node2:1", "--network-interface", "eth0"]
OWN_LIBRARY = "libm.so.6"

# One write, so that the ranks' lines stay whole.
SHOW = ["sh", "-c", 'echo "$(hostname)|$MINE|$LD_PRELOAD|$PYTHONPATH"']

FORK_ON_NODE2 = """\
    import os
    from mpi4py import MPI
    if MPI.Get_processor_name() == "node2":
        os.fork()  # blame
    MPI.COMM_WORLD.barrier()
"""


def on_two_hosts(sandbox, *words, stack=(), unshared=(), env=()):
    stack = [*stack, *two_hosts(*unshared)]
    return sandbox.guard(*words, stack=stack, env={**HEALTHY_MPI, **dict(env)})


def shown_on_node2(result):
    assert result.returncode == 0
    (line,) = [line for line in result.stdout.splitlines() if "node2|" in line]
    mine, preload, python_path = line.split("|")[1:]
    return mine, preload.split(":")[:-1], python_path.split(":") if python_path else []


def assert_all_seen(sandbox, size=2):
    coverage = sandbox.report()["coverage"]
    assert (coverage["ranks_seen"], coverage["ranks_unseen"]) == (list(range(size)), [])
    assert coverage["world_size"] == size
    ranks = [record for record in sandbox.records("process") if record["rank"] is not None]
    assert {record["host"] for record in ranks} == {"node1", "node2"}


def test_preloading_alone_leaves_the_second_host_unguarded(sandbox):
    sandbox.out.mkdir()
    preload = [f"LD_PRELOAD={PACKAGE}/libforkguard.so", f"FORKGUARD_OUT={sandbox.out}"]
    command = ["env", *preload, *MPIRUN, PYTHON, "-c", "pass"]
    assert sandbox.run(*two_hosts(), *command, env=HEALTHY_MPI).returncode == 0
    coverage = sandbox.report()["coverage"]
    assert (coverage["ranks_seen"], coverage["ranks_unseen"]) == ([0], [1])
    text = sandbox.run(FORKGUARD, "report", sandbox.out).stdout
    assert "Nothing is known of rank 1" in text
    assert "(rank 0: 1 of 2 ranks)" in text


def test_a_dangerous_fork_on_the_second_host_is_reported(sandbox, efa):
    job = sandbox.write("job.py", FORK_ON_NODE2)
    result = on_two_hosts(sandbox, *MPIRUN, PYTHON, job, stack=efa)
    assert f"{OUR_HEADLINE} 1, node2" in result.stderr
    finding = sandbox.finding()
    assert (finding["ranks"], finding["hosts"], where(finding)) == ([1], ["node2"], place(job))
    assert_all_seen(sandbox)


@pytest.mark.parametrize(
    ("words", "env", "files"),
    [
        (["-x", "MINE"], {}, {}),
        (["--mca", "mca_base_env_list", "MINE"], {}, {}),
        ([], {"OMPI_MCA_mca_base_env_list": "MINE"}, {}),
        (["-mca", "mca_base_env_list_delimiter", "+"], {"OMPI_MCA_mca_base_env_list": "MINE"}, {}),
        ([], {}, {".openmpi/mca-params.conf": "# a note\nmca_base_env_list = MINE\n"}),
        ([], {"OMPI_MCA_mca_base_param_files": "own"}, {"own": "mca_base_env_list=MINE\n"}),
        (["-tune", "tuned"], {}, {"tuned": "-x MINE\n"}),
    ],
)
def test_open_mpi_still_forwards_the_users_variables(sandbox, words, env, files):
    for name, text in files.items():
        sandbox.write(name, text)
    result = on_two_hosts(sandbox, *MPIRUN, *words, *SHOW, env={"MINE": "kept", **env})
    assert shown_on_node2(result) == ("kept", [], [])
    assert_all_seen(sandbox)


@pytest.mark.parametrize(
    "words",
    [
        ["--map-by", "node", "-x", f"LD_PRELOAD={OWN_LIBRARY}", "-x", "PYTHONPATH=/own"],
        ["--mca", "mca_base_env_list", f"LD_PRELOAD={OWN_LIBRARY};PYTHONPATH=/own"],
    ],
)
def test_open_mpi_adds_to_the_users_path_lists(sandbox, words):
    result = on_two_hosts(sandbox, "timeout", "100", *MPIRUN, *words, *SHOW)
    assert shown_on_node2(result) == ("", [OWN_LIBRARY], ["/own"])
    assert_all_seen(sandbox)


@pytest.mark.parametrize("script", [[], ["sh", "-c", '"$@"', "sh"]])
@pytest.mark.parametrize("login", [[], ["libdl.so.2", "librt.so.1"]])
def test_open_mpi_leaves_each_host_its_own_path_lists(sandbox, script, login):
    exports = f"export LD_PRELOAD='{' '.join(login)}' PYTHONPATH=/login;" if login else ""
    sandbox.write(
        "login/ssh", f'#!/bin/sh\nshift 2\nexec /run/bin/ssh node2 "{exports}" "$@"'
    ).chmod(0o755)
    agent = ["--mca", "plm_rsh_agent", sandbox.directory / "login/ssh -x"]
    env = {"LD_PRELOAD": OWN_LIBRARY, "PYTHONPATH": "/here"}
    result = on_two_hosts(sandbox, *script, *MPIRUN, *agent, *SHOW, env=env)
    assert shown_on_node2(result) == ("", login, ["/login"] if login else [])
    assert f"node1||{OWN_LIBRARY}:{PACKAGE}/libforkguard.so|/here" in result.stdout
    assert_all_seen(sandbox)


@pytest.mark.parametrize(
    "own", [["--mca", "orte_launch_agent", "/usr/bin/orted"], ["--launch-agent", "nice orted"]]
)
def test_open_mpi_keeps_the_users_launch_agent(sandbox, own):
    assert on_two_hosts(sandbox, *MPIRUN, *own, "true").returncode == 0
    assert_all_seen(sandbox)


def test_every_program_of_one_mpirun_is_guarded_and_keeps_its_arguments(sandbox):
    first = ["-H", "node1", "-n", "1", "--oversubscribe", "echo", "-x", "PYTHONPATH=mine"]
    result = on_two_hosts(sandbox, "mpirun", *first, ":", "-H", "node2", "-n", "1", *SHOW)
    assert "-x PYTHONPATH=mine" in result.stdout.splitlines()
    assert_all_seen(sandbox)


@pytest.mark.parametrize("own", ["-x MINE", "--mca mca_base_env_list MINE"])
def test_an_mpirun_in_a_script_is_guarded(sandbox, own):
    script = sandbox.write("job.sh", f'MINE=kept {" ".join(MPIRUN)} {own} "$@"')
    assert shown_on_node2(on_two_hosts(sandbox, "bash", script, *SHOW)) == ("kept", [], [])
    assert_all_seen(sandbox)


def test_the_programs_of_an_app_file_are_guarded(sandbox):
    app = sandbox.write("app", "-H node1 -n 1 true\n-H node2 -n 1 true\n")
    assert on_two_hosts(sandbox, *MPIRUN, "--app", app).returncode == 0
    assert_all_seen(sandbox)


def test_a_scripts_newer_values_survive_when_a_scheduler_starts_the_daemons(sandbox):
    srun = sandbox.write(
        "bin/srun",
        """\
        #!/bin/bash
        [[ $1 == --version || $1 == -V ]] && exec echo slurm 22.05.8
        while [[ $1 == -* ]]; do shift; done
        export SLURM_NODEID=0 SLURMD_NODENAME=node2
        exec ssh node2 "$(export -p); ${*@Q}"
        """,
    )
    srun.chmod(0o755)
    script = sandbox.write(
        "job.sh",
        f"""\
        export SLURM_JOBID=1 SLURM_NODELIST=node1,node2 SLURM_TASKS_PER_NODE=1,1
        PATH={srun.parent}:$PATH LD_PRELOAD={OWN_LIBRARY}:$LD_PRELOAD mpirun --mca plm slurm "$@"
        """,
    )
    assert shown_on_node2(on_two_hosts(sandbox, "bash", script, *SHOW)) == ("", [OWN_LIBRARY], [])
    assert_all_seen(sandbox)


def test_a_path_that_needs_quotes_reaches_the_second_host(sandbox):
    sandbox.out = sandbox.directory / "it's $(a); b"
    assert on_two_hosts(sandbox, *MPIRUN, "true").returncode == 0
    assert_all_seen(sandbox)


@pytest.mark.horovod
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], ("kept", [], ["/outer"])),
        (["-genvnone"], ("", [], [])),
        (["-envnone"], ("", [], [])),
        (["-genvlist", "MINE,PYTHONPATH"], ("kept", [], ["/outer"])),
        (["-genvnone", "-genv", "LD_PRELOAD", OWN_LIBRARY], ("", [OWN_LIBRARY], [])),
        (
            ["-genv", f"LD_PRELOAD={OWN_LIBRARY}", "-env", "PYTHONPATH", "/own"],
            ("kept", [OWN_LIBRARY], ["/own"]),
        ),
    ],
)
def test_mpich_guards_every_rank(sandbox, words, expected):
    env = {"MINE": "kept", "PYTHONPATH": "/outer"}
    result = on_two_hosts(sandbox, *MPIEXEC, *words, *SHOW, stack=horovod_stack(), env=env)
    assert shown_on_node2(result) == expected
    assert_all_seen(sandbox)


@pytest.mark.horovod
def test_horovodrun_guards_every_rank_over_mpi(sandbox):
    own = f"--mpi-args=-genv LD_PRELOAD {OWN_LIBRARY}"
    result = on_two_hosts(sandbox, "horovodrun", *HOROVOD, own, *SHOW, stack=horovod_stack())
    assert shown_on_node2(result) == ("", [OWN_LIBRARY], [])
    assert_all_seen(sandbox)


@pytest.mark.horovod
def test_horovodrun_guards_every_rank_over_gloo(sandbox):
    # conda-forge builds Horovod without gloo, which only the ranks would need.
    horovodrun = sandbox.write(
        "horovodrun",
        """\
        #!/usr/bin/env python
        from horovod.runner import launch
        launch.gloo_built = lambda verbose: True
        if __name__ == "__main__":
            launch.run_commandline()
        """,
    )
    horovodrun.chmod(0o755)
    result = on_two_hosts(sandbox, horovodrun, *HOROVOD, "--gloo", *SHOW, stack=horovod_stack())
    assert shown_on_node2(result) == ("", [], [])
    assert_all_seen(sandbox)


@pytest.mark.torch
def test_the_tasks_around_torchrun_are_not_ranks_of_its_world(sandbox):
    # Ranks 0 and 1 are on node2, and lose the shim. The tasks 0 and 1 of mpirun keep it.
    script = sandbox.write(
        "task.sh",
        """\
        [ "$OMPI_COMM_WORLD_RANK" = 1 ] && unset LD_PRELOAD
        torchrun --nnodes 2 --nproc-per-node 2 --node-rank $((1 - OMPI_COMM_WORLD_RANK)) \\
            --master-addr node2 --no-python true
        """,
    )
    assert on_two_hosts(sandbox, *MPIRUN, "sh", script).returncode == 0
    coverage = sandbox.report()["coverage"]
    assert (coverage["ranks_seen"], coverage["ranks_unseen"]) == ([2, 3], [0, 1])


@pytest.mark.torch
def test_a_torchrun_on_each_host_makes_one_report(sandbox):
    torchrun = "torchrun --nnodes 2 --master-addr node1 --no-python --node-rank"
    guarded = " ".join(map(str, [*sandbox.guarded(), torchrun]))
    both = f"ssh node2 {guarded} 1 true & {guarded} 0 true && wait $!"
    assert sandbox.run(*two_hosts(), "sh", "-c", both).returncode == 0
    assert_all_seen(sandbox)


def test_a_rank_copied_to_the_rank_variable_is_not_a_new_world(sandbox):
    task = '[ "$OMPI_COMM_WORLD_RANK" = 1 ] || RANK=0 WORLD_SIZE=2 /bin/true'
    assert on_two_hosts(sandbox, *MPIRUN, "sh", "-c", task).returncode == 0
    assert_all_seen(sandbox)


def test_a_host_without_the_directory_keeps_its_own_records(sandbox, efa):
    job = sandbox.write("job.py", FORK_ON_NODE2)
    local = sandbox.directory / "local"
    local.mkdir()
    sandbox.out = local / "deep/records"
    script = f'"$@"; ssh node2 cp -a {local}/deep {sandbox.directory}/from-node2'
    stack = [*efa, *two_hosts(local), "sh", "-c", script, "sh"]
    result = sandbox.guard(*MPIRUN, PYTHON, job, stack=stack)
    assert f"{OUR_HEADLINE} 1, node2" in result.stderr
    assert sandbox.report()["coverage"]["ranks_unseen"] == [1]

    sandbox.out = sandbox.directory / "from-node2/records"
    assert where(sandbox.finding()) == place(job)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (sandbox.out, sandbox.out.parent)}
    assert modes == {0o700}


@pytest.mark.parametrize("script", [[], ["sh", "-c", '"$@"', "sh"]])
def test_a_host_without_forkguard_still_runs_its_ranks(sandbox, script):
    job = "from mpi4py import MPI; assert MPI.COMM_WORLD.allreduce(1) == 2"
    result = on_two_hosts(sandbox, *script, *MPIRUN, PYTHON, "-c", job, unshared=[PACKAGE])
    assert result.returncode == 0
    assert "Nothing is known of rank 1" in result.stderr
