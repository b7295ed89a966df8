import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from support import (
    DATA,
    FORKGUARD,
    HEALTHY_MPI,
    JOBS,
    LIBRARY_TEXT,
    OUR_HEADLINE,
    PACKAGE,
    PYTHON,
    PYTHON_VERSIONS,
    horovod_stack,
    place,
    python,
    where,
)

MANIFEST = "forkguard-bundle.json"
SYSTEM_PYTHON = "/usr/bin/python3"
both_ways = pytest.mark.parametrize(
    "way", [{}, {"FORKGUARD_PYTHON": "none"}], ids=["python", "shell"]
)


@pytest.fixture
def bundle(sandbox):
    """A bundle that has been moved to a path that LD_PRELOAD cannot hold."""
    assert sandbox.run(FORKGUARD, "bundle", "made").returncode == 0
    return (sandbox.directory / "made").rename(sandbox.directory / "moved here")


@pytest.fixture
def image(sandbox, bundle):
    """Put before a command, this hides forkguard's install and makes the bundle read-only."""
    folder = shlex.quote(str(bundle))
    hidden = [f"mount -t tmpfs none {shlex.quote(str(path))}" for path in {PACKAGE, sys.prefix}]
    hidden.sort(key=len, reverse=True)
    return sandbox.in_mount_namespace("; ".join([*hidden, f"mount --bind -o ro {folder} {folder}"]))


@pytest.fixture
def job(sandbox):
    return Path(shutil.copy(JOBS / "bare_fork_job.py", sandbox.directory))


def run_ids(sandbox):
    return {record["run"] for record in sandbox.records("process")}


@pytest.mark.namespaces
@both_ways
def test_a_moved_bundle_guards_a_job_that_cannot_see_the_install(
    sandbox, efa, bundle, image, job, way
):
    assert "No module named" in sandbox.run(*image, SYSTEM_PYTHON, "-c", "import forkguard").stderr
    unguarded = sandbox.run(*efa, *image, SYSTEM_PYTHON, job)
    assert LIBRARY_TEXT in unguarded.stderr

    run = [*efa, *image, bundle / "bin/forkguard", "run", "--out", "records"]
    logged = sandbox.run(*run, SYSTEM_PYTHON, job, env=way)
    assert logged.returncode == unguarded.returncode != 0
    assert OUR_HEADLINE.partition(";")[0] in logged.stderr
    assert where(sandbox.finding()) == place(job)

    catcher = sandbox.script("""
        import forkguard
        start_fabric()
        try:
            os.fork()
        except forkguard.UnsafeForkError as error:
            print(error.event.verdict)
    """)
    raised = sandbox.run(*run, "--mode=raise", "--", SYSTEM_PYTHON, catcher, env=way)
    assert raised.stdout == "will-abort\n"
    fixed = sandbox.run(*run, SYSTEM_PYTHON, job, env={**way, "FORKGUARD_MODE": "fix"})
    assert (fixed.returncode, fixed.stdout) == (0, "the child exited with 7\n")


@pytest.mark.namespaces
def test_an_image_with_no_usable_python(sandbox, bundle):
    old = sandbox.write("old-python", "#!/bin/sh\nexit 1\n")
    old.chmod(0o755)
    image = sandbox.in_mount_namespace(f"mount --bind old-python {SYSTEM_PYTHON}")
    command = [bundle / "forkguard-run", "--out", "records", "bash", "-c", "(exit 0); exit 5"]
    assert sandbox.run(*image, *command, env={"PATH": "/usr/bin:/bin"}).returncode == 5
    assert [fork["verdict"] for fork in sandbox.report()["forks"]] == ["safe"]


@pytest.mark.pythons
def test_python_3_8_reads_the_projects_file(sandbox, bundle):
    sandbox.write("pyproject.toml", '[tool.forkguard]\nmode = "raise"')
    command = [bundle / "forkguard-run", "printenv", "FORKGUARD_MODE"]
    assert sandbox.run(*command, env={"FORKGUARD_PYTHON": python("3.8")}).stdout == "raise\n"


@pytest.mark.pythons
@pytest.mark.parametrize("version", PYTHON_VERSIONS)
def test_the_copy_of_psutil_works_on_every_python(sandbox, shared_bundle, version):
    code = """if True:
        import os, subprocess, sys
        sys.path.insert(0, sys.argv[1])
        from forkguard.launch import termination
        job = subprocess.Popen(["/bin/sleep", "600"], env=termination.JOB_MARKER)
        termination.terminate_job(None, are_ranks_exiting=False)
        print(job.wait(), os.path.dirname(termination.psutil.__file__))
    """
    result = sandbox.run(python(version), "-I", "-S", "-B", "-c", code, shared_bundle / "lib")
    assert result.stdout == f"-15 {shared_bundle}/lib/psutil\n"


def test_a_bundle_and_its_own_bundle_hold_psutils_licence(sandbox, bundle):
    sandbox.run(bundle / "bin/forkguard", "bundle", "second")
    for directory in (bundle, sandbox.directory / "second"):
        assert "Giampaolo Rodola" in (directory / "lib/psutil/LICENSE").read_text()


def test_a_version_managers_script_does_not_change_the_jobs_environment(sandbox, bundle):
    sandbox.write("shims/python3", f'#!/bin/sh\nMANAGED=1 exec {PYTHON} "$@"').chmod(0o755)
    path = f"{sandbox.directory}/shims:/usr/bin:/bin"
    result = sandbox.run(bundle / "forkguard-run", "--fail-on=never", "env", env={"PATH": path})
    assert (result.returncode, "MANAGED" in result.stdout) == (0, False)


def test_the_shell_script_sets_all_that_run_sets(sandbox, bundle):
    bundle = bundle.rename(sandbox.directory / "plain")
    options = ["--mode", "fix", "--out", "a b", "--stall-after", "1.500", "--kill-on-stall"]
    options += ["--watch", "--workers", "server", "-v"]
    theirs = {
        "LD_PRELOAD": "libm.so.6 /old/libforkguard.so",
        "PYTHONPATH": "/mine::",
    }
    theirs |= {"RANK": 0, "FORKGUARD_RUN": "job-0123456789ab", "FORKGUARD_DISABLE": 0}

    def environment(interpreter):
        env = {**theirs, "FORKGUARD_PYTHON": interpreter}
        lines = sandbox.run(bundle / "forkguard-run", *options, "env", env=env).stdout.splitlines()
        of_python = "FORKGUARD_PY", "FORKGUARD_LINEAGE", "FORKGUARD_REPORTER"
        return {line for line in lines if not line.startswith(of_python)}

    by_shell = environment("none")
    assert "FORKGUARD_MODE=fix" in by_shell
    assert environment(PYTHON) - by_shell == set()


@both_ways
@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param("open-mpi", marks=pytest.mark.mpi),
        pytest.param("mpich", marks=pytest.mark.horovod),
        "by-variable",
    ],
)
def test_ranks_agree_on_one_run_for_each_job(sandbox, bundle, way, launcher):
    start = {
        "open-mpi": lambda: ["mpirun", "-n", 2],
        "mpich": lambda: [*horovod_stack(), "mpiexec", "-n", 2],
        # As torchrun does on one host, without its seconds of imports.
        "by-variable": lambda: ["sh", "-c", 'for n in 0 1; do RANK=$n "$@"; done; :', "sh"],
    }[launcher]()
    for jobs in (1, 2):
        command = [*start, bundle / "forkguard-run", "--out", "records", "true"]
        assert sandbox.run(*command, env={**HEALTHY_MPI, **way}).returncode == 0
        assert len(run_ids(sandbox)) == jobs
        assert sandbox.report()["coverage"]["ranks_seen"] == [0, 1]


@both_ways
def test_links_to_it_and_the_default_place_for_records(sandbox, bundle, way):
    (sandbox.directory / "links").mkdir()
    (sandbox.directory / "links/first").symlink_to("../moved here/forkguard-run")
    (sandbox.directory / "guard").symlink_to(sandbox.directory / "links/first")
    result = sandbox.run("./guard", "printf", "%s|", "a b", "", "--mode", env=way)
    assert (result.stdout, result.stderr) == ("a b||--mode|", "")
    assert sandbox.report("--all")["coverage"]["processes"] == 1


@pytest.mark.namespaces
@both_ways
def test_a_read_only_home(sandbox, efa, bundle, job, way):
    bundle = bundle.rename(sandbox.directory / "plain")
    home = sandbox.in_mount_namespace('mount --bind -o ro "$HOME" "$HOME"')
    result = sandbox.run(
        *efa, *home, bundle / "forkguard-run", "--mode", "fix", PYTHON, job, env=way
    )
    assert result.returncode == 0
    assert "cannot keep records" in result.stderr


@both_ways
def test_disable_turns_it_off(sandbox, bundle, way):
    env = {**way, "FORKGUARD_DISABLE": "true"}
    result = sandbox.run(bundle / "forkguard-run", "--mode", "fix", "env", env=env)
    assert "HOME=" in result.stdout
    assert "LD_PRELOAD" not in result.stdout


@both_ways
@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["--mode", "rase", "true"], 125, "'rase' is unknown"),
        (["--stall-after", "soon", "true"], 125, "'soon'"),
        (["--kill-on-stall", "true"], 125, "needs --stall-after"),
        (["--bogus", "true"], 125, "--bogus"),
        (["--out"], 125, "--out"),
        ([], 125, "no command given"),
        (["no-such-program"], 127, "not found"),
    ],
)
def test_bad_usage(sandbox, bundle, way, words, status, cause):
    result = sandbox.run(bundle / "forkguard-run", *words, env=way)
    assert result.returncode == status
    assert cause in result.stderr


def test_every_module_of_the_job_is_there(bundle):
    for part in ("_job", "_boot"):
        sources = list((PACKAGE / part).rglob("*.py"))
        assert sources
        for source in sources:
            copy = bundle / "lib/forkguard" / source.relative_to(PACKAGE)
            assert copy.read_bytes() == source.read_bytes()


@pytest.mark.parametrize("target", ["mine", "mine/README"])
def test_what_is_not_a_bundle_is_left_alone(sandbox, target):
    notes = sandbox.write("mine/README", "precious")
    result = sandbox.run(FORKGUARD, "bundle", target)
    assert result.returncode == 2
    assert target in result.stderr
    assert (list(notes.parent.iterdir()), notes.read_text()) == ([notes], "precious")


def test_an_earlier_bundle_is_updated_around_the_users_files(sandbox, bundle):
    shutil.copy(DATA / "samples/bundle-format-1.json", bundle / MANIFEST)
    stale = sandbox.write(bundle / "lib/forkguard/gone.py", "")
    notes = sandbox.write(bundle / "notes", "precious")
    shim = bundle / "lib/forkguard/libforkguard.so"
    with shim.open("rb") as in_use:
        assert sandbox.run(FORKGUARD, "bundle", bundle).returncode == 0
        assert not shim.samefile(f"/proc/self/fd/{in_use.fileno()}")
    assert (stale.exists(), notes.read_text()) == (False, "precious")
    assert "bin/forkguard" in json.loads((bundle / MANIFEST).read_text())["files"]
