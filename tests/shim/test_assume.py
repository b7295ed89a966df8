"""--assume: the cluster's findings, on a machine that has no fabric."""

import json

import pytest
from support import (
    DATA,
    FORKGUARD,
    HEALTHY_MPI,
    IMPORTABLE,
    JOBS,
    PYTHON,
    horovod_stack,
    place,
    python,
    where,
)
from support.pythons import PYTHON_VERSIONS, each_python

NO_FABRIC = {**HEALTHY_MPI, "OMPI_MCA_btl": "self,vader", "OMPI_MCA_pml": "ob1"}
MARKED = "import forkguard; forkguard.mark_hazard()\n"


def assume(sandbox, profile, *words, options=(), stack=(), env=None):
    guard = [FORKGUARD, "run", "--out", sandbox.out, "--assume", profile, *options, "--"]
    return sandbox.run(*stack, *guard, *words, env={**NO_FABRIC, **(env or {})})


def profile(sandbox, **fields):
    document = {"format": 1, "verdict": "will-abort", "python": "3.9", **fields}
    return sandbox.write("site.json", json.dumps(document))


def summarize(report):
    return [(f["problem"], f["severity"], f["ranks"], where(f)) for f in report["findings"]]


@pytest.mark.mpi
@pytest.mark.pythons
@pytest.mark.torch
def test_saved_profile_predicts_what_the_real_stack_does(sandbox, efa):
    """The cluster runs Python 3.9, except for the DataLoader job. The CI runner has a newer one."""
    saved = sandbox.directory / "cluster.json"
    doctor = sandbox.run(*efa, FORKGUARD, "doctor", "--python", python("3.9"), "--save", saved)
    assert doctor.returncode == 1
    for name in ("bare_fork", "pool", "subprocess", "loader"):
        job = JOBS / f"{name}_job.py"
        clusters = PYTHON if name == "loader" else python("3.9")
        assert sandbox.guard("mpirun", "-n", 2, clusters, job, stack=efa).returncode != 0
        (real,) = summarize(sandbox.report())
        assert assume(sandbox, saved, "mpirun", "-n", 2, PYTHON, job).returncode == 0
        (predicted,) = summarize(sandbox.report())
        assert (
            (*predicted[:2], predicted[3])
            == (*real[:2], real[3])
            == ("efa-fork-abort", "error", place(job))
        )
        assert set(real[2]) <= set(predicted[2])  # The first abort ends the other rank.


@pytest.mark.parametrize(
    ("name", "problem"), [("efa", "efa-fork-abort"), ("verbs", "fork-corrupts-memory")]
)
@pytest.mark.mpi
def test_hazard_starts_with_mpi_and_the_finding_names_the_profile(sandbox, name, problem):
    job = sandbox.script("""
        reap(os.fork())
        from mpi4py import MPI
        reap(os.fork())  # blame
    """)
    assert sandbox.guard(PYTHON, job, env=NO_FABRIC).returncode == 0
    assert sandbox.report()["findings"] == []
    result = assume(sandbox, name, PYTHON, job, options=["--fail-on", "error"])
    assert result.returncode == 1
    assert f"an assumption, from the profile {name}, which applies from MPI_Init" in result.stderr
    finding = sandbox.finding()
    assert (finding["problem"], where(finding), finding["assumed"]) == (problem, place(job), name)


@pytest.mark.horovod
def test_hazard_starts_with_horovod(sandbox):
    job = sandbox.script("""
        import horovod.torch as hvd
        reap(os.fork())
        hvd.init()
        reap(os.fork())  # blame
    """)
    assume(sandbox, "efa", "mpiexec", "-n", 1, "python", job, stack=horovod_stack())
    assert where(sandbox.finding()) == place(job)


@pytest.mark.parametrize("flags", [[], ["-I"]])
@pytest.mark.torch
def test_hazard_starts_with_torch_distributed(sandbox, flags):
    job = sandbox.script("""
        from torch.distributed import HashStore, init_process_group
        reap(os.fork())
        init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
        reap(os.fork())  # blame
    """)
    assume(sandbox, "efa", PYTHON, *flags, job, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert where(sandbox.finding()) == place(job)


@each_python(PYTHON_VERSIONS)
@pytest.mark.parametrize("cluster", ["3.9", "3.11"])
def test_subprocess_is_judged_by_the_clusters_python(sandbox, version, cluster):
    job = sandbox.write(
        "job.py",
        f"""{MARKED}import subprocess
subprocess.run(["/bin/true"], check=True)  # plain
subprocess.run(["/bin/true"], check=True, preexec_fn=int)  # always
""",
    )
    assert assume(sandbox, profile(sandbox, python=cluster), python(version), job).returncode == 0
    flagged = [(where(found), found["count"]) for found in sandbox.report()["findings"]]
    markers = ["plain", "always"] if cluster == "3.9" else ["always"]
    assert flagged == [(place(job, marker), 1) for marker in markers]


@pytest.mark.pythons
def test_multiprocessing_forks_as_on_the_cluster_although_the_local_python_would_not(sandbox):
    job = sandbox.write(
        "job.py", f"{MARKED}import multiprocessing as m\nm.Process().start()  # blame"
    )
    assert assume(sandbox, "efa", python("3.14"), job).returncode == 0
    assert sandbox.finding()["through"] == "multiprocessing > os.fork"


@pytest.mark.parametrize(("mode", "status", "findings"), [("raise", 1, 1), ("spawn", 0, 0)])
def test_modes_act_on_a_fork_that_only_the_cluster_makes(sandbox, mode, status, findings):
    job = sandbox.write("job.py", f"{MARKED}import subprocess\nsubprocess.run(['echo', 'ran'])")
    result = assume(sandbox, "efa", PYTHON, job, options=["--mode", mode])
    assert (result.returncode, result.stdout) == (status, "" if status else "ran\n")
    assert ("UnsafeForkError" in result.stderr) == bool(status)
    assert len(sandbox.report()["findings"]) == findings


@pytest.mark.parametrize(
    ("fields", "variable", "verdict"),
    [
        ({"libfabric": "1.11.0"}, "RDMAV_FORK_SAFE", "safe"),
        ({"libfabric": "1.11.0"}, "FI_EFA_FORK_SAFE", "will-abort"),
        ({"libfabric": "1.15.0", "rdma_device": True}, "FI_EFA_FORK_SAFE", "child-may-crash"),
        ({"verdict": "unsafe", "rdma_device": True}, "RDMAV_FORK_SAFE", "child-may-crash"),
        ({"verdict": "unknown"}, "RDMAV_FORK_SAFE", "unknown"),
        ({"verdict": "safe"}, "NOTHING", "safe"),
    ],
)
def test_jobs_variables_count_as_on_the_cluster(sandbox, fields, variable, verdict):
    job = sandbox.script(f"{MARKED}print(forkguard.check().verdict); reap(os.fork())")
    result = assume(sandbox, profile(sandbox, **fields), PYTHON, job, env={variable: 1})
    assert result.stdout == f"{verdict}\n"
    assert [fork["verdict"] for fork in sandbox.report()["forks"]] == [verdict]


@pytest.mark.mpi
@pytest.mark.pythons
def test_install_assumes_too_even_after_mpi_has_started(sandbox):
    job = sandbox.script(f"""
        import forkguard
        from mpi4py import MPI
        forkguard.install(out={str(sandbox.out)!r}, assume="efa")
        reap(os.fork())  # blame
    """)
    assert sandbox.run(python("3.9"), job, env={**NO_FABRIC, **IMPORTABLE}).returncode == 0
    assert where(sandbox.finding()) == place(job)


def test_mark_does_nothing_without_an_assumption(sandbox):
    job = sandbox.script(f"{MARKED}reap(os.fork())")
    assert sandbox.run(PYTHON, job).returncode == sandbox.guard(PYTHON, job).returncode == 0
    assert sandbox.report()["findings"] == []


@pytest.mark.parametrize(
    ("options", "command", "status"),
    [
        ("--assume efa", "ls | cat", 1),
        ("--assume efa", f"{PYTHON} -c '{MARKED.strip()}'", 0),
        ("", f"FORKGUARD_DISABLE=1 {PYTHON} -c pass", 2),
    ],
)
def test_the_gate_fails_if_no_fork_was_judged(sandbox, options, command, status):
    script = f'eval "$(forkguard env {options})"; {command}; forkguard report --fail-on warning'
    result = sandbox.run("sh", "-c", script)
    assert result.returncode == status
    assert ("no fork was judged" in result.stdout) == (status == 1)


def test_project_file_names_its_profile_and_a_flag_turns_it_off(sandbox):
    profile(sandbox)
    sandbox.write("pyproject.toml", '[tool.forkguard]\nassume = "site.json"')
    job = sandbox.script(f"{MARKED}reap(os.fork())", "deeper/job.py")
    sandbox.guard(PYTHON, job, cwd=job.parent)
    assert sandbox.finding()["assumed"] == "site"
    sandbox.guard(
        FORKGUARD,
        "run",
        "--assume",
        "off",
        PYTHON,
        "-c",
        f"{MARKED}print(forkguard.check().verdict)",
    )
    assert sandbox.report()["findings"] == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_stored_profile_opens_with_any_bom_and_line_ending(sandbox, encoding):
    text = (DATA / "samples/profile-format-1.json").read_text().replace("\n", "\r\n")
    (sandbox.directory / "site.json").write_bytes(text.encode(encoding))
    assume(sandbox, "site.json", PYTHON, sandbox.script(f"{MARKED}reap(os.fork())"))
    assert "libfabric 1.11.0" in " ".join(sandbox.finding()["evidence"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "is no file, and is not shipped"),
        ("{", "not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "this is no profile"),
        ('{"forkguard": "baseline"}', "this is no profile"),
        ('{"format": 2}', "needs a newer forkguard"),
        ('{"format": 1, "pyton": "3.9"}', "'pyton' is unknown: did you mean python?"),
        ('{"format": 1, "python": 3.9}', "python: 3.9 is not text"),
        ('{"format": 1, "python": "3.9"}', "'verdict' is missing"),
        ('{"format": 1, "python": "3.9", "verdict": "will_abort"}', "did you mean will-abort?"),
        ('{"format": 1, "python": "new", "verdict": "safe"}', "python: 'new' is no version"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_broken_profile_stops_the_job_before_it_starts(sandbox, text, cause):
    if text:
        sandbox.write("site.json", text)
    result = assume(sandbox, "site.json", "echo", "ran")
    assert (result.returncode, result.stdout) == (125, "")
    assert "site.json" in result.stderr
    assert cause in result.stderr


def test_fork_server_starts_before_the_mark(sandbox):
    job = sandbox.write("job.py", f"{MARKED}import multiprocessing as m\nm.Process().start()")
    options = ["--workers", "server", "--fail-on", "warning"]
    assert assume(sandbox, "efa", PYTHON, job, options=options).returncode == 0
    assert "served" in [fork["action"] for fork in sandbox.report()["forks"]]


@pytest.mark.parametrize(
    ("name", "variable", "problems"),
    [
        ("efa", "NOTHING", ["efa-fork-abort"]),
        ("efa-2026", "NOTHING", []),
        ("efa-2026", "RDMAV_FORK_SAFE", []),
        ("efa-2026", "FI_EFA_FORK_SAFE", []),
        ("infiniband-2026", "NOTHING", []),
        ("infiniband-2026", "RDMAV_FORK_SAFE", ["child-segfault"]),
    ],
)
def test_todays_clusters_let_ordinary_code_fork(sandbox, name, variable, problems):
    job = sandbox.script(f"{MARKED}import subprocess; subprocess.run('true'); reap(os.fork())")
    result = assume(sandbox, name, PYTHON, job, options=["--fail-on=warning"], env={variable: 1})
    assert result.returncode == bool(problems)
    assert sorted({finding["problem"] for finding in sandbox.report()["findings"]}) == problems
    assert ("the stack of 2021: today's is efa-2026" in result.stderr) == (name == "efa")


@pytest.mark.mpi
def test_a_fork_that_only_the_cluster_would_abort_is_not_the_cause_of_a_stall(sandbox):
    job = sandbox.script("""
        import threading
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 1:
            reap(os.fork())
            threading.Event().wait()
        MPI.COMM_WORLD.Barrier()
    """)
    options = ["--stall-after", 2, "--kill-on-stall"]
    result = assume(sandbox, "efa", "mpirun", "-n", 2, PYTHON, job, options=options)
    assert ("rank 1 is stuck" in result.stderr, "aborted in the fork" in result.stderr) == (
        True,
        False,
    )
