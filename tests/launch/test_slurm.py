import json
import shlex

import pytest
from support import FORKGUARD, JOBS, LIBRARY_TEXT, REPOSITORY, place, slurm, where

pytestmark = [pytest.mark.slurm, pytest.mark.namespaces]

JOB = JOBS / "bare_fork_job.py"
SHOW_MODE = "printenv FORKGUARD_MODE"


def in_batch(sandbox, script):
    sandbox.write("batch.sh", f"#!/bin/bash\n{script}\n")
    # sbatch --wait sleeps for seconds between its polls.
    return (
        'sbatch --quiet -n 2 -o batch.log batch.sh; while [ -n "$(squeue -h)" ]; do '
        "sleep 0.1; done; cat batch.log"
    )


def ranks_by_run(sandbox):
    runs = {}
    for record in sandbox.records("process"):
        runs.setdefault(record["run"], set()).add(record["rank"])
    return [ranks - {None} for ranks in runs.values()]


@pytest.fixture(params=["login", "batch"])
def submit(request, sandbox):
    def run(script):
        script = in_batch(sandbox, script) if request.param == "batch" else script
        return sandbox.run(*slurm(), "bash", "-c", script)

    return run


def test_run_around_srun_sees_every_rank(sandbox, submit):
    submit("forkguard run --out records srun -n 2 python -c pass")
    coverage = sandbox.report()["coverage"]
    assert (coverage["ranks_seen"], coverage["world_size"]) == ([0, 1], 2)
    assert ranks_by_run(sandbox) == [{0, 1}]


def test_each_step_is_one_run(sandbox, submit):
    sandbox.run(FORKGUARD, "bundle", "fg")
    installed = "srun -n 2 forkguard run --out records python -c pass\n"
    by_shell = "FORKGUARD_PYTHON=none srun -n 2 fg/forkguard-run --out records true\n"
    submit(installed * 2 + by_shell * 2)
    assert ranks_by_run(sandbox) == [{0, 1}] * 4


def test_env_in_a_batch_script(sandbox):
    script = 'eval "$(forkguard env)"; srun true; forkguard report --format json'
    result = sandbox.run(*slurm(), "bash", "-c", in_batch(sandbox, script))
    assert json.loads(result.stdout)["coverage"]["ranks_seen"] == [0, 1]


@pytest.fixture
def site(sandbox):
    """Runs a script on a cluster that is set up as the manual says, in mounts of its own."""
    sandbox.run(FORKGUARD, "bundle", "fg")
    example = (REPOSITORY / "examples/forkguard-task-prolog").read_text()
    bundle = shlex.quote(str(sandbox.directory / "fg"))
    prolog = sandbox.write(
        "forkguard-task-prolog", example.replace("bundle=/opt/forkguard", f"bundle={bundle}")
    )
    prolog.chmod(0o755)
    etc = sandbox.in_mount_namespace(
        "mkdir -p layer; mount -t tmpfs none layer; mkdir layer/upper layer/work; "
        "mount -t overlay -o lowerdir=/etc,upperdir=layer/upper,workdir=layer/work none /etc; "
        "cp site.toml /etc/forkguard.toml"
    )

    def run(settings, script, stack=()):
        sandbox.write("site.toml", settings)
        return sandbox.run(*stack, *etc, *slurm(f"TaskProlog={prolog}"), "bash", "-c", script)

    return run


def test_the_prolog_cures_a_job_unless_its_user_opts_out(sandbox, site, efa):
    step = f"srun -n 2 python {shlex.quote(str(JOB))}"
    script = f"FORKGUARD_DISABLE=1 {step} 2>opted-out.log; {step}"
    result = site('mode = "fix"\nout = "~/records"', script, efa)
    opted_out = (sandbox.directory / "opted-out.log").read_text()
    assert LIBRARY_TEXT in opted_out
    assert "forkguard[" not in opted_out
    assert (result.returncode, result.stdout) == (0, "the child exited with 7\n" * 2)
    (fork,) = sandbox.report("--all", sandbox.out)["forks"]
    assert (where(fork), fork["ranks"]) == (place(JOB), [0, 1])
    assert ranks_by_run(sandbox) == [{0, 1}]


def test_a_batch_job_is_one_run_without_the_prolog_in_it(sandbox, site):
    site('out = "~/records"', in_batch(sandbox, "srun true; srun true"))
    assert ranks_by_run(sandbox) == [{0, 1}]
    programs = {record["program"].rpartition("/")[2] for record in sandbox.records("process")}
    assert programs == {"bash", "srun", "true"}


def test_a_job_that_another_submits_is_a_run_of_its_own(sandbox, site):
    site("", in_batch(sandbox, "sbatch --quiet -o second.log --wrap true"))
    runs = [run for run in sandbox.default_runs.iterdir() if list(run.glob("*.jsonl"))]
    assert len(runs) == 2


@pytest.mark.parametrize("is_batch", [False, True])
def test_users_outrank_the_site(sandbox, site, is_batch):
    sandbox.write("project/pyproject.toml", '[tool.forkguard]\nmode = "raise"')
    script = f"""
        srun -n 1 {SHOW_MODE}
        cd project
        srun -n 1 {SHOW_MODE}
        FORKGUARD_MODE=spawn srun -n 1 {SHOW_MODE}
        srun -n 1 forkguard run --mode log {SHOW_MODE}
        forkguard run -q --mode fix srun -n 1 {SHOW_MODE}
    """
    result = site('mode = "abort"', in_batch(sandbox, script) if is_batch else script)
    assert result.stdout.split() == ["abort", "raise", "spawn", "log", "fix"]


def test_nothing_broken_fails_a_job(sandbox, site):
    sandbox.write("project/pyproject.toml", "[tool.forkguard")
    step = "srun printenv FORKGUARD_PROLOG_SAYS"
    script = f"set -e; {step}; (cd project; {step}); mv fg gone; {step}; "
    result = site('mod = "fix"', script + in_batch(sandbox, "echo done"))
    site_file, project_file, no_bundle, *batch_log = result.stdout.splitlines()
    assert result.returncode == 0
    assert "/etc/forkguard.toml: the key 'mod' is unknown" in site_file
    assert "pyproject.toml: not valid TOML" in project_file
    assert "No such file" in no_bundle
    assert "the job goes on" in batch_log[-2]
    assert batch_log[-1] == "done"


def test_a_path_stays_text_through_the_prolog(sandbox, site):
    name = "a b'\"=$(touch ran) \\ é "
    site(f"out = {json.dumps(f'~/{name}')}", "srun true")
    assert sandbox.report(name)["coverage"]["ranks_seen"] == [0]
    assert not (sandbox.directory / "ran").exists()


@pytest.mark.parametrize(
    "shell", ["salloc -n 2", "srun -n 2 --pty bash", "srun -n 2 --mpi=pmix --pty bash"]
)
def test_an_interactive_shell_is_not_a_rank_but_its_steps_are(sandbox, shell):
    alone = "forkguard run --out records --fail-on never true"
    step = "srun --overlap -n 2 forkguard run --out records true"
    sandbox.write("batch.sh", f"#!/bin/sh\nexec {alone}\n")
    wait = 'while [ -n "$(squeue -hn batch.sh)" ]; do sleep 0.1; done'
    # The shell's other task reads no script, and ends at once.
    sandbox.write(".bashrc", f"{alone}; {step}; sbatch -n 1 batch.sh; {wait}; exit")
    cluster = slurm("LaunchParameters=use_interactive_step")
    sandbox.run(*cluster, "script", "-qec", shell, "/dev/null", env={"SHELL": "/bin/bash"})
    assert sorted(map(sorted, ranks_by_run(sandbox))) == [[], [], [0, 1]]
