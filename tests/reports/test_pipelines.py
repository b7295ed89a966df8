"""The GitHub action, and the example recipes for GitHub, GitLab and Slurm."""

import shutil
from pathlib import Path

import pytest
import setuptools
from support import HEALTHY_MPI, PYTHON, REPOSITORY, line_of, slurm
from support.github_runner import Runner, load
from support.readers import (
    Markdown,
    junit_failures,
    marked_lines,
    sarif_place,
    sarif_run,
    workflow_commands,
)
from support.stacks import cached

EXAMPLE = REPOSITORY / "examples/ci-project"
WORKFLOW = ".github/workflows/forks.yml"

pytestmark = pytest.mark.readers

NO_FABRIC = {
    **HEALTHY_MPI,
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_mtl": "^ofi",
    "OMPI_MCA_pml": "ob1",
}

# These replace the example's script in tests that do not need PyTorch, which is slow to import.
HEALTHY_JOB = "import os\nfrom mpi4py import MPI\n"
FORKING_JOB = HEALTHY_JOB + "os.fork() or os._exit(0)\nos.wait()\n"


@pytest.fixture(scope="module")
def runner_files(tmp_path_factory):
    """The action's checkout and RUNNER_TEMP. The tests share them, so that it is built once."""
    top = tmp_path_factory.mktemp("runner")
    source = top / "forkguard"
    for name in ("csrc", "forkguard", "scripts"):
        built = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(REPOSITORY / name, source / name, ignore=built)
    for name in ("action.yml", "setup.py", "pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, source)
    (top / "temp dir").mkdir()
    (top / "setuptools").mkdir()
    for name in Path(setuptools.__file__).parents[1].iterdir():
        if name.name.startswith(("setuptools", "_distutils_hack")):
            (top / "setuptools" / name.name).symlink_to(name)
    return top


@pytest.fixture
def project(sandbox, runner_files):
    directory = Path(shutil.copytree(EXAMPLE, sandbox.directory / "project"))
    (directory / ".git").mkdir()
    (directory / "tools").mkdir()
    (directory / "tools/forkguard").symlink_to(runner_files / "forkguard")
    return directory


@pytest.fixture
def run_steps(sandbox, project, runner_files):
    offline = {
        "PIP_NO_INDEX": 1,
        "PIP_NO_DEPS": 1,
        "PIP_NO_BUILD_ISOLATION": 0,  # pip reads this one the wrong way round.
        "PYTHONPATH": runner_files / "setuptools",
        "CFLAGS": "-O0",
    }
    temp = runner_files / "temp dir"
    return lambda *steps: Runner(sandbox, project, temp, {**NO_FABRIC, **offline}).run_steps(*steps)


def steps_of(job):
    return load(EXAMPLE / WORKFLOW)["jobs"][job]["steps"]


def action(**inputs):
    given = {name.replace("_", "-"): value for name, value in inputs.items()}
    return {"uses": "./tools/forkguard", "with": given, "if": "!cancelled()"}


def errors(runner):
    return [command.message for command in workflow_commands(runner.log) if command.name == "error"]


def add_workers(project):
    script = project / "train.py"
    script.write_text(script.read_text().replace("num_workers=0", "num_workers=2"))
    return "train.py", line_of(script, "num_workers")


def assert_green(runner):
    assert not runner.has_failed
    assert not workflow_commands(runner.log)
    assert "check passed" in runner.summary


@pytest.mark.mpi
@pytest.mark.torch
def test_the_example_is_green_without_workers(run_steps):
    runner = run_steps(*steps_of("one-command"))
    assert_green(runner)
    assert "total 2016" in runner.log


@pytest.mark.mpi
@pytest.mark.torch
def test_workers_after_mpi_init_turn_the_example_red_at_that_line(sandbox, project, run_steps):
    place = add_workers(project)
    runner = run_steps(*steps_of("one-command"))
    assert "total 2016" in runner.log  # The job itself succeeds on this machine.
    assert runner.has_failed
    assert len(errors(runner)) == 1
    assert marked_lines(runner.log) == [place]
    assert "Fails: efa-fork-abort at {}:{}".format(*place) in Markdown(runner.summary).text
    assert sarif_place(*sarif_run(Path(runner.outputs["sarif"]).read_text())["results"]) == place
    assert len(junit_failures(Path(runner.outputs["junit"]).read_text())) == 1
    (finding,) = sandbox.report(runner.outputs["records"])["findings"]
    assert (finding["ranks"], finding["assumed"]) == ([0, 1], "efa")
    assert "libfabric.so" not in str(finding["fabric"])
    assert all(cure in str(finding["fixes"]) for cure in ("num_workers=0", "--workers server"))


@pytest.mark.mpi
@pytest.mark.torch
def test_the_fork_server_turns_it_green_again(project, run_steps):
    add_workers(project)
    runner = run_steps(action(**steps_of("one-command")[-1]["with"], workers="server"))
    assert_green(runner)
    assert "total 2016" in runner.log


@pytest.mark.mpi
def test_later_steps_are_guarded(project, run_steps):
    (project / "train.py").write_text(FORKING_JOB)
    runner = run_steps(*steps_of("later-steps"))
    assert runner.has_failed
    assert marked_lines(runner.log) == [("train.py", 3)]
    (project / "train.py").write_text(HEALTHY_JOB)
    assert_green(run_steps(*steps_of("later-steps")))


def test_guarded_steps_that_never_reach_the_hazard_are_red(run_steps):
    runner = run_steps(action(phase="guard"), {"run": "python -c pass"}, action(phase="report"))
    assert runner.has_failed
    assert "No process started MPI" in errors(runner)[0]


def test_the_reporting_step_does_not_count_as_a_guarded_one(project, run_steps):
    (project / "pyproject.toml").unlink()
    runner = run_steps(action(phase="guard"), action(phase="report"))
    assert runner.has_failed
    assert "check failed" in runner.summary


def test_the_jobs_own_preload_stays(run_steps):
    own = {"run": 'echo LD_PRELOAD=libm.so.6 >>"$GITHUB_ENV"'}
    show = "printenv LD_PRELOAD"
    runner = run_steps(own, action(phase="guard"), {"run": show}, action(run=show))
    assert runner.log.count("libm.so.6:") == 2


@pytest.mark.mpi
def test_a_failed_command_is_red_and_still_reported_on(project, run_steps):
    (project / "train.py").write_text(FORKING_JOB)
    runner = run_steps(action(run="python train.py; exit 7", fail_on="never"))
    assert runner.has_failed
    assert errors(runner) == ["The guarded command exited with status 7."]
    assert marked_lines(runner.log, "warning") == [("train.py", 3)]


@pytest.mark.mpi
def test_a_baseline_and_a_working_directory_are_honoured(sandbox, project, run_steps):
    sandbox.write("project/sub dir/job.py", FORKING_JOB)
    inputs = {"run": "python job.py", "working_directory": "sub dir"}
    runner = run_steps(action(**inputs))
    assert marked_lines(runner.log) == [("sub dir/job.py", 3)]
    accept = ["report", runner.outputs["records"], "--write-baseline", "sub dir/known.json"]
    sandbox.run("forkguard", *accept, cwd=project)
    assert_green(run_steps(action(**inputs, baseline="known.json")))


def test_a_run_with_no_profile_says_that_it_has_none(project, run_steps):
    (project / "pyproject.toml").unlink()
    (notice,) = workflow_commands(run_steps(action(run="python -c pass")).log)
    assert "No profile is assumed" in notice.message


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "Give either"),
        ({"run": "true", "phase": "guard"}, "Give either"),
        ({"phase": "report"}, "needs an earlier step"),
        ({"phase": "guard", "mode": "rase"}, "raise"),
    ],
)
def test_wrong_inputs_are_named(run_steps, inputs, message):
    runner = run_steps(action(**inputs))
    assert runner.has_failed
    assert message in runner.log


@pytest.mark.parametrize("name", ["assume", "baseline", "fail_on", "mode", "workers", "phase"])
def test_an_input_cannot_inject_a_command(project, run_steps, name):
    runner = run_steps(
        action(**{"phase": "guard", name: "\"'; touch hit; $(touch hit)\n::warning::x"})
    )
    assert runner.has_failed
    assert not (project / "hit").exists()
    assert [command.name for command in workflow_commands(runner.log)] == ["error"]


@pytest.mark.actionlint
def test_actionlint_accepts_the_workflow_and_knows_the_actions_inputs(sandbox, project):
    programs = cached("actionlint/bin")
    lint = [programs / "actionlint", "-shellcheck", programs / "shellcheck"]
    assert sandbox.run(*lint, cwd=project).returncode == 0
    workflow = project / WORKFLOW
    workflow.write_text(workflow.read_text().replace("phase:", "stage:"))
    assert 'input "stage" is not defined' in sandbox.run(*lint, cwd=project).stdout
    scripts = [REPOSITORY / "scripts/github-action", REPOSITORY / "examples/forkguard.sbatch"]
    assert sandbox.run(programs / "shellcheck", *scripts).returncode == 0


@pytest.mark.parametrize(
    ("schema", "path"),
    [("github-actions", REPOSITORY / "action.yml"), ("gitlab-ci", EXAMPLE / ".gitlab-ci.yml")],
)
def test_the_files_fit_their_schemas(sandbox, schema, path):
    check = [PYTHON, "-m", "check_jsonschema", "--builtin-schema", f"vendor.{schema}"]
    assert sandbox.run(*check, path).returncode == 0


@pytest.mark.parametrize(("script", "failures"), [(HEALTHY_JOB, 0), (FORKING_JOB, 1)])
@pytest.mark.mpi
def test_the_gitlab_recipe_leaves_a_junit_file(sandbox, project, script, failures):
    (project / "train.py").write_text(script)
    (project / "pyproject.toml").unlink()
    job = load(project / ".gitlab-ci.yml")["forks"]
    env = {**NO_FABRIC, **job["variables"], "CI_PROJECT_DIR": project}
    status, _ = (
        sandbox.run("bash", "-ec", "\n".join(job[part]), cwd=project, env=env).returncode
        for part in ("script", "after_script")
    )
    assert status == failures
    cases = junit_failures((project / job["artifacts"]["reports"]["junit"]).read_text())
    assert [case.name for case in cases] == ["efa-fork-abort at train.py:3 in <module>"] * failures


@pytest.mark.slurm
@pytest.mark.namespaces
def test_the_slurm_recipe_fails_the_job_for_a_finding_and_for_a_failed_command(sandbox, project):
    marked = "import os, forkguard\nforkguard.mark_hazard()\n"
    endings = {"healthy": "", "forking": "os.fork() or os._exit(0)", "failing": "os._exit(7)"}
    for name, ending in endings.items():
        (project / f"{name}.py").write_text(marked + ending)
    submit = (
        'for name in "$@"; do (sbatch -Q --wait -n 2 "$0" python $name.py; echo $name $?) & done'
    )
    recipe = REPOSITORY / "examples/forkguard.sbatch"
    result = sandbox.run(*slurm(), "bash", "-c", f"{submit}; wait", recipe, *endings, cwd=project)
    assert sorted(result.stdout.splitlines()) == ["failing 7", "forking 1", "healthy 0"]
    reports = [Markdown(path.read_text()).text for path in project.glob("forkguard-*.md")]
    assert len(reports) == 3
    assert sum("efa-fork-abort at forking.py:3" in report for report in reports) == 1
    assert all("(ranks 0, 1 of 2)" in report for report in reports)
