"""The `forkguard` command runs in the job's environment, and neither affects the other."""

import re
import runpy
import shutil
import signal
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support import DATA, FORKGUARD, PACKAGE, PYTHON, python
from support.stacks import cached

START_SCRIPT = Path(FORKGUARD).with_name("forkguard-start.py")
NEEDED = runpy.run_path(str(START_SCRIPT))["_NEEDED"]
RELEASE = "python{}.{}".format(*sys.version_info)


@pytest.fixture(params=["installed", "bundle", "bundle without Python"])
def forkguard(request, sandbox, shared_bundle):
    if request.param == "installed":
        return FORKGUARD
    sandbox.environment["FORKGUARD_PYTHON"] = PYTHON if request.param == "bundle" else "none"
    return shared_bundle / "bin/forkguard"


@pytest.fixture
def jobs_variables(sandbox):
    """Each of these breaks a Python 3.11, or makes it print something."""
    for name in ("signal", "argparse", "json", "jinja2", "sitecustomize", "usercustomize"):
        sandbox.write(f"own/{name}.py", f"print('the job has its own {name}')")
    return {
        "PYTHONPATH": sandbox.directory / "own",
        "PYTHONHOME": sandbox.directory / "own",
        "PYTHONINSPECT": 1,
        "PYTHONVERBOSE": 1,
        "PYTHONPROFILEIMPORTTIME": 1,
        "PYTHONIOENCODING": "no-such-codec",
        "PYTHONHASHSEED": "none",
        "PYTHONMALLOC": "mimalloc",
        "PYTHONPLATLIBDIR": "elsewhere",
        "PYTHONWARNINGS": "bad",
    }


@pytest.mark.parametrize("inside", [{}, {"PMI_RANK": 0}, {"FORKGUARD_DISABLE": 1}])
def test_the_job_gets_its_environment_as_it_was(sandbox, forkguard, jobs_variables, inside):
    odd = {"BASH_FUNC_module%%": "() { echo 'a'\n}", "a.b-c": "$(x)\\ \udcff", "EMPTY": ""}
    env = {**jobs_variables, **odd, **inside, "LANG": "C", "PWD": sandbox.directory}

    def observe(*guard):
        result = sandbox.run(*guard, "env", "-0", env=env)
        assert (result.returncode, result.stderr) == (0, "")
        entries = result.stdout.split("\0")
        return {entry for entry in entries if not re.match("FORKGUARD_(?!DROP)|LD_PRELOAD=", entry)}

    assert observe(forkguard, "run") == observe()


@pytest.mark.parametrize(
    "words", [["env"], ["report", DATA / "samples/records-format-1", "--format=html"], ["--help"]]
)
def test_every_command_ignores_the_jobs_variables(sandbox, jobs_variables, words):
    assert sandbox.run(PYTHON, "-c", "pass", env=jobs_variables).returncode != 0
    result = sandbox.run(FORKGUARD, *words, env=jobs_variables)
    assert (result.stderr, "forkguard" in result.stdout) == ("", True)
    assert "the job has its own" not in result.stdout


def test_an_empty_environment_gains_only_our_variables(sandbox):
    lines = sandbox.run("env", "-i", *sandbox.guarded(), "env").stdout.splitlines()
    assert [line[:11] for line in lines if not line.startswith("FORKGUARD_")] == ["LD_PRELOAD="]


@pytest.mark.pythons
def test_a_job_with_a_pythonhome_is_guarded(sandbox):
    job = [python("3.9"), "-c", "import os, forkguard; os.fork() or os._exit(0); print('trained')"]
    assert sandbox.guard(*job, env={"PYTHONHOME": cached("python-3.9")}).stdout == "trained\n"
    assert len(sandbox.report()["forks"]) == 1


@pytest.mark.parametrize("inside", [{}, {"PMI_RANK": 0}])
@pytest.mark.parametrize("ignored", ["", "PIPE", "XFSZ INT QUIT HUP TSTP"])
def test_the_job_gets_its_signals_as_they_were(sandbox, forkguard, inside, ignored):
    def prepare():
        for name in ignored.split():
            signal.signal(signal.Signals[f"SIG{name}"], signal.SIG_IGN)
        if sandbox.environment.get("FORKGUARD_PYTHON") != "none":  # dash clears the mask.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2, signal.SIGRTMAX])

    def observe(*guard):
        job = ["grep", "^Sig[BI]", "/proc/self/status"]
        return sandbox.run(*guard, *job, preexec_fn=prepare, env=inside).stdout

    assert observe(forkguard, "run") == observe() != ""


def test_no_directory_is_named_after_a_variable(sandbox, forkguard):
    result = sandbox.run(forkguard, "run", "--out", "$SCRATCH/records", "true")
    assert (result.returncode, "$SCRATCH" in result.stderr) == (125, True)
    assert not (sandbox.directory / "$SCRATCH").exists()


def install_command(prefix, first_lines):
    (prefix / "bin").mkdir(parents=True)
    rest = START_SCRIPT.read_text().partition("\n")[2]
    (prefix / "bin" / START_SCRIPT.name).write_text(f"{first_lines}\n{rest}")
    return shutil.copy(FORKGUARD, prefix / "bin")


AS_UV_WRITES = """#!/bin/sh\n'''exec' '/a b/python' "$0" "$@"\n' '''"""


@pytest.mark.parametrize("line", ["#!{}", "#! {} -sP", "#!/moved/python", AS_UV_WRITES])
def test_the_python_is_found_and_its_hooks_are_not_run(sandbox, line):
    prefix = sandbox.directory / "a prefix"
    packages = prefix / "lib" / RELEASE / "site-packages"
    sandbox.write(packages / "sitecustomize.py", "print('sitecustomize')")
    sandbox.write(packages / "coverage.pth", "import sys; print('a .pth file')")
    for name in NEEDED:
        (packages / name).symlink_to(PACKAGE.parent / name)
    interpreter = prefix / ("other/python3.x" if "{}" in line else "bin/python3")
    command = install_command(prefix, line.format(interpreter))
    interpreter.parent.mkdir(exist_ok=True)
    interpreter.symlink_to(Path(PYTHON).resolve())
    (sandbox.directory / "link").symlink_to(command)
    result = sandbox.run("./link", "run", "echo", "trained")
    assert (result.stdout, result.stderr) == ("trained\n", "")


@pytest.mark.pythons
def test_an_installation_that_needs_pythonpath_looks_there_last(sandbox, jobs_variables):
    command = install_command(sandbox.directory / "module", f"#!{python('3.12')}")
    path = f"{jobs_variables['PYTHONPATH']}:{PACKAGE.parent}"
    result = sandbox.run(command, "run", "echo", "trained", env={"PYTHONPATH": path})
    assert (result.stdout, result.stderr) == ("trained\n", "")


def test_a_plain_run_does_not_import_psutil(sandbox):
    imports = sandbox.run(PYTHON, "-X", "importtime", "-m", "forkguard", "run", "true").stderr
    assert "forkguard.cli.summary" in imports and "psutil" not in imports


def test_a_command_away_from_its_installation_says_so(sandbox):
    result = sandbox.run(shutil.copy(FORKGUARD, sandbox.directory), "run", "true")
    assert (result.returncode, "forkguard-start.py: No such file" in result.stderr) == (125, True)


@pytest.mark.parametrize("minor", range(8, 17))
def test_the_start_script_lists_exactly_the_dependencies(monkeypatch, minor):
    markers = {"python_version": f"3.{minor}", "extra": ""}
    declared = map(Requirement, metadata.requires("forkguard"))
    names = [each.name for each in declared if not each.marker or each.marker.evaluate(markers)]
    modules = {name.lower().replace("pyelftools", "elftools") for name in names}
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, minor))
        needed = runpy.run_path(str(START_SCRIPT))["_NEEDED"]
    assert set(needed) == {"forkguard", *modules}
