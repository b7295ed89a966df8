"""Ordinary programs print the same and end the same, with forkguard and without."""

import shutil
import subprocess
from pathlib import Path

import pytest
from support import GUARDS, PYTHON
from support.stacks import need

FILES = Path(__file__).with_name("tools")
CHILDREN = str(FILES / "children.c")

# Each tool's shell command, run among the files of tools/, and a line that shows that it worked.
TOOLS = {
    "bash": ("bash children.sh", "trapped USR1"),
    "make": ("make -s -j4", "children: 40"),
    "git": ("sh -e history.sh", "the hook ran"),
    "gdb": (
        "make -s children && gdb -q -batch -x children.gdb ./children"
        " | grep -o '^[$].*\\|children: .*'",
        "$2 = 2",
    ),
    "node": ("node children.js", "worker: from a thread"),
    "java": (
        "javac Children.java && java Children"
        " && java -Djdk.lang.Process.launchMechanism=FORK Children",
        "caught",
    ),
    "go": ("CGO_ENABLED=0 go build children.go && ./children", "children: 8"),
    "go with cgo": ("CGO_ENABLED=1 go build children.go cgo.go && ./children", "forked in C: 3"),
    "joblib": (f"{PYTHON} parallel.py", "multiprocessing 285"),
}
PRELOADED_JOBS = {
    "C": ("{children}", "children: 40"),
    "Python": (f"ASAN_OPTIONS=detect_leaks=0 {PYTHON} pool.py", "285 from a shell"),
}


@pytest.fixture(scope="module")
def go_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("go")


@pytest.fixture
def run(sandbox, go_cache):
    def in_fresh_copy(name, *words, **variables):
        directory = shutil.copytree(FILES, sandbox.directory / name)
        result = sandbox.run(
            *words, cwd=directory, env={"GOCACHE": go_cache, **variables}, timeout=300
        )
        return result.returncode, result.stdout, result.stderr

    return in_fresh_copy


def assert_guards_change_nothing(sandbox, run, plain, words, **variables):
    for name, options in GUARDS.items():
        guard = sandbox.guarded_with(*options)
        assert run(name, *guard, *words, **variables) == plain, name
        assert sandbox.report()["coverage"]["processes"] > 0


def library(name):
    path = subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip()
    need(Path(path).is_absolute(), name)
    return Path(path).resolve()


@pytest.mark.parametrize("tool", TOOLS)
def test_tool(sandbox, run, tool):
    command, proof = TOOLS[tool]
    need(tool == "joblib" or shutil.which(tool.split()[0]), tool)
    status, stdout, _ = plain = run("plain", "sh", "-c", command)
    assert status == 0
    assert proof in stdout.splitlines()
    assert_guards_change_nothing(sandbox, run, plain, ["sh", "-c", command])


@pytest.mark.parametrize("job", PRELOADED_JOBS)
@pytest.mark.parametrize("position", ["before", "after"])
@pytest.mark.parametrize("name", ["libjemalloc.so.2", "libasan.so"])
def test_preloaded_beside_the_shim(sandbox, run, build, name, position, job):
    command, proof = PRELOADED_JOBS[job]
    command = command.format(children=build(CHILDREN, "children", "-pthread"))
    if position == "before":
        words, variables = ["sh", "-c", f"exec env {command}"], {"LD_PRELOAD": library(name)}
    else:
        words, variables = ["sh", "-c", f"LD_PRELOAD=$LD_PRELOAD:{library(name)} {command}"], {}
    status, stdout, _ = plain = run("plain", *words, **variables)
    assert (status, stdout) == (0, f"{proof}\n")
    assert_guards_change_nothing(sandbox, run, plain, words, **variables)
    assert sandbox.report()["forks"]


@pytest.mark.parametrize(("argument", "status"), [("", 0), ("overflow", 1)])
def test_a_program_built_with_asan(sandbox, build, argument, status):
    program = build(CHILDREN, "children", "-pthread", "-fsanitize=address")
    for guard in [], sandbox.guarded("log"), sandbox.guarded("fix"):
        result = sandbox.run(*guard, program, *argument.split())
        assert (result.returncode, result.stdout) == (status, "children: 40\n")
        assert ("heap-buffer-overflow" in result.stderr) if status else result.stderr == ""


def test_the_environment_differs_only_as_documented(run, sandbox):
    plain = set(run("plain", "env")[1].splitlines())
    for name, options in GUARDS.items():
        guarded = set(run(name, *sandbox.guarded_with(*options), "env")[1].splitlines())
        changed = {line.partition("=")[0] for line in plain ^ guarded}
        assert {key for key in changed if not key.startswith("FORKGUARD_")} == {"LD_PRELOAD"}
