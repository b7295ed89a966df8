"""What the job's log says at a fork: the stack, the route, the advice, and where it all goes."""

import re

import pytest
from support import FORKGUARD, LIBRARY_TEXT, PYTHON, line_of, place, where

HEADLINE = "(efa-fork-abort; "
LIBRARY = """\
    import os
    def enter(then=None): return middle(then)
    def middle(then): return then() if then else leave()
    def leave(): os.fork() or os._exit(0); os.wait()
"""
START = "import forkguard, tool; forkguard.mark_hazard()\n"


def stack_in(stderr):
    """The lines of the first stack."""
    lines = re.search(r"stack {4}.*\n(?:forkguard: {12}.*\n)*", stderr)[0].splitlines()
    return [re.sub(r"^(stack|forkguard:) +", "", line) for line in lines]


def assume(sandbox, job, *options):
    sandbox.write("site-packages/tool.py", LIBRARY)
    guard = sandbox.guarded_with("--assume", "efa", *options)
    return sandbox.run(*guard, PYTHON, job, env={"PYTHONPATH": "site-packages"})


@pytest.mark.parametrize("options", [[], ["-v"]])
def test_the_stack_is_pythons_own_with_library_frames_folded(sandbox, options):
    body = "def step(): tool.enter()\ntool.enter(step)\n"
    hook = "import os, traceback; os.register_at_fork(before=traceback.print_stack)\n"
    job = sandbox.write("job.py", hook + START + body)
    stderr = assume(sandbox, job, *options).stderr
    pythons = re.findall(r'(?m)^  (File ".*)', stderr)
    folded = "[2 library frames: -v shows them]"
    assert len(pythons) == 7
    expected = pythons if options else [pythons[0], folded, pythons[3], folded, pythons[6]]
    assert stack_in(stderr) == expected


@pytest.mark.parametrize(("options", "most"), [([], 24), (["-v"], 100)])
def test_a_deep_stack_leaves_the_advice_whole_for_people_and_for_explain(sandbox, options, most):
    body = "def down(n): down(n - 1) if n else tool.leave()\ndown(500)\n"
    result = assume(sandbox, sandbox.write("job.py", START + body), *options)
    stack = stack_in(result.stderr)
    assert (stack[0], len(stack)) == (f"[{503 - most} outer frames]", most + 1)
    assert f"records  forkguard report {sandbox.out}" in result.stderr

    message = result.stderr.partition("forkguard: 1 finding")[0]
    explained = sandbox.run(FORKGUARD, "explain", sandbox.write("job.log", message)).stdout
    assert "job.py:2 in down" in explained
    assert "the profile efa" in explained
    assert "What ended the job" not in explained, "the fork was only assumed to abort"


@pytest.mark.parametrize(
    ("mode", "words"),
    [("log", ", assumed"), ("raise", ", refused, assumed"), ("abort", ", aborted, assumed")],
)
def test_the_outcome_follows_the_tag(sandbox, mode, words):
    result = assume(sandbox, sandbox.write("job.py", f"{START}tool.leave()"), "--mode", mode)
    assert re.search(r"pid \d+\)(.*)", result.stderr)[1] == words


@pytest.mark.parametrize("way", ["run", "rank", "install"])
def test_verbose_gives_the_stack_of_a_safe_fork_once(sandbox, way):
    install = "import forkguard; forkguard.install(verbose=True)\n" if way == "install" else ""
    job = sandbox.script(f"{install}reap(os.fork())  # blame")
    guard = [] if way == "install" else sandbox.guarded_with("-v")
    rank = {"RANK": 0, "WORLD_SIZE": 1} if way == "rank" else {}
    stderr = sandbox.run(*guard, PYTHON, job, env=rank).stderr
    assert stderr.count(f'stack    File "{job}", line {line_of(job)}, in <module>') == 1


@pytest.mark.parametrize(
    ("variables", "lines"),
    [
        ({}, []),
        ({"FI_PROVIDER": "efa,shm", "FI_EFA_FORK_SAFE": "0"}, []),
        ({"FI_PROVIDER": "^efa"}, ["FI_PROVIDER=tcp or ^efa leaves the handler armed"]),
        ({"FI_EFA_FORK_SAFE": "1"}, ["FI_EFA_FORK_SAFE=1 needs libfabric 1.13 or newer"]),
    ],
)
def test_no_help_lines_appear_only_for_variables_that_are_set(sandbox, efa, variables, lines):
    job = sandbox.script("start_fabric(); reap(os.fork())")
    settings = [f"{name}={value}" for name, value in variables.items()]
    result = sandbox.guard("env", *settings, PYTHON, job, stack=efa)
    assert LIBRARY_TEXT in result.stderr
    assert re.findall("no help  (.*)", result.stderr) == lines
    assert len(sandbox.finding()["no_help"]) == 2
    assert (result.stderr.count("nothing is at risk"), "false alarm" in result.stderr) == (1, False)


@pytest.mark.parametrize(
    "name", ["pandas/tests/io.py", "trainer/test_io.py", "trainer/io_test.py", "a/conftest.py"]
)
def test_an_installed_test_is_the_users_code(sandbox, name):
    test = sandbox.write(f"site-packages/{name}", f"{START}tool.enter()  # blame")
    assume(sandbox, sandbox.write("job.py", f"import runpy; runpy.run_path('{test}')"))
    assert where(sandbox.finding()) == place(test)


def test_a_frameworks_test_helper_is_not_the_users_code(sandbox):
    helper = sandbox.write("site-packages/torch/test_case.py", f"{START}tool.enter()")
    job = sandbox.write("job.py", f"import runpy; runpy.run_path('{helper}')  # blame")
    assume(sandbox, job)
    assert where(sandbox.finding()) == place(job)


def test_through_names_each_library_once(sandbox):
    sandbox.write("site-packages/other/__init__.py", "import tool, other.deep")
    sandbox.write("site-packages/other/deep.py", "import tool; tool.enter(lambda: tool.leave())")
    assume(sandbox, sandbox.write("job.py", f"{START}import other"))
    assert sandbox.finding()["through"] == "import other > tool > os.fork"


REDIRECTIONS = {
    "file": "os.dup2(os.open('job.log', os.O_WRONLY | os.O_CREAT), 2)",
    "null": "os.dup2(os.open(os.devnull, os.O_WRONLY), 2)",
    "capture": "import tempfile; file = tempfile.TemporaryFile(); os.dup2(file.fileno(), 2)",
    "closed": "os.close(2)",
    "data": "os.close(2); data = open('job.log', 'w')",
}


@pytest.mark.parametrize(
    ("redirection", "mode", "has_shell", "output"),
    [
        ("file", "log", True, "job.log"),
        ("file", "abort", False, "job.log"),
        ("null", "log", True, "stderr"),
        ("capture", "abort", True, "stderr"),
        ("data", "abort", True, "stderr"),
        ("null", "abort", False, "stdout"),
        ("closed", "log", False, "stdout"),
    ],
)
def test_the_message_of_a_fatal_fork_gets_past_a_redirection(
    sandbox, efa, redirection, mode, has_shell, output
):
    install = f"import forkguard; forkguard.install(mode='{mode}')"
    job = sandbox.script(f"{install}\nstart_fabric()\n{REDIRECTIONS[redirection]}\nos.fork()")
    log = sandbox.write("job.log", "")
    shell = ["sh", "-c", '"$@" || exit', "sh"] if has_shell else []
    result = sandbox.run(*efa, *shell, PYTHON, job)
    assert result.returncode != 0
    texts = {"job.log": log.read_text(), "stderr": result.stderr, "stdout": result.stdout}
    assert [name for name, text in texts.items() if HEADLINE in text] == [output]


def test_a_file_of_results_gets_no_message(sandbox, efa):
    job = sandbox.script(f"start_fabric()\n{REDIRECTIONS['null']}\nos.fork()")
    into_file = ["sh", "-c", 'exec "$@" >results', "sh"]
    result = sandbox.run(*efa, *into_file, *sandbox.guarded(), PYTHON, job, env={"RANK": 0})
    assert (result.returncode != 0, (sandbox.directory / "results").read_text()) == (True, "")
    assert sandbox.finding()["problem"] == "efa-fork-abort"
