"""The manual's commands run, and its links lead somewhere."""

import re
import runpy
import shlex
import shutil
from importlib import import_module

import pytest
from support import DATA, HEALTHY_MPI, REPOSITORY

from forkguard.cli.main import COMMANDS
from forkguard.config import settings

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)
    return [text for kind, text in found if kind == language]


def test_guide_prints_what_it_shows(sandbox, efa):
    steps = "".join(blocks(REPOSITORY / "docs/guide.md", "console")).split("\n$ ")
    steps = [step.removeprefix("$ ").splitlines() for step in steps]
    shutil.copytree(REPOSITORY / "examples", sandbox.directory / "examples")
    script = "exec 2>&1; cd examples\n" + "".join(f"{step[0]}\necho @@@\n" for step in steps)
    outputs = sandbox.run(*efa, "bash", "-c", script).stdout.split("@@@\n")
    assert len(outputs) == len(steps) + 1
    for (command, *shown), output in zip(steps, outputs):
        assert "Traceback" not in output, command
        for line in shown:
            pattern = ".*".join(map(re.escape, line.split("...")))
            assert re.search(f"^{pattern}$", output, re.M), command


@pytest.mark.mpi
def test_other_pages_commands_run(sandbox):
    """On a job that only starts MPI. Those that need a cluster have tests of their own."""
    sandbox.write("train.py", "from mpi4py import MPI")
    sandbox.write("tests/test_it.py", "def test_it(): from mpi4py import MPI")
    sandbox.write("last-night.log", "training finished")
    shutil.copy(DATA / "samples/profile-format-1.json", sandbox.directory / "cluster.json")
    lines = [line for page in PAGES for text in blocks(page, "sh") for line in text.splitlines()]
    runnable = [
        line for line in lines if re.match(r"(forkguard|pytest|mpirun) (?!stacks|run bash)", line)
    ]
    assert len(runnable) > 10
    for line in runnable:
        line = re.sub(r"-n \d+", "-n 1", line).replace("mpirun ...", "...")
        result = sandbox.run("bash", "-c", line.replace("...", "python train.py"), env=HEALTHY_MPI)
        assert result.returncode == 0, line


@each_page
def test_every_flag_script_and_setting_exists(page, tmp_path, monkeypatch):
    text = page.read_text()
    for name, rest in re.findall(rf"forkguard ({'|'.join(COMMANDS)})\b([^`\n|#;]*)", text):
        known = import_module(f"forkguard.cli.{name}").make_parser()._option_string_actions
        own = re.split(r" (?:-- |mpirun|mpiexec|srun|torchrun|horovodrun|python|bash)", rest)[0]
        assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", own)) <= set(known), shlex.quote(rest)
    paths = re.findall(r"(?<![\w/])(?:scripts|examples|csrc|tests|forkguard)/[\w./-]*\w", text)
    for path in set(paths) - {"forkguard/v1"}:  # the name of a SARIF fingerprint
        assert (REPOSITORY / path).exists(), path
    for source in blocks(page, "python"):
        compile(source, page.name, "exec")
    monkeypatch.chdir(tmp_path)
    for table in blocks(page, "toml"):
        heading = "" if table.startswith("[") else "[tool.forkguard]\n"
        (tmp_path / "pyproject.toml").write_text(heading + table)
        assert settings.resolve({}, as_flags=True) != settings.Settings()


@pytest.mark.parametrize("page", [*PAGES, REPOSITORY / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{target}#{anchor}"


def test_problem_pages_match_the_catalogue():
    generator = runpy.run_path(str(REPOSITORY / "scripts/problem_pages.py"))
    written = {page.name: page.read_text() for page in generator["DIRECTORY"].iterdir()}
    assert written == generator["pages"](), "run scripts/problem_pages.py"


def test_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= 14_000


def test_ci_runs_the_readmes_test_command():
    (command,) = [text for text in blocks(PAGES[0], "sh") if text.endswith("/pytest\n")]
    assert command in (REPOSITORY / ".ci/run").read_text()


def test_readme_links_every_page():
    readme = (REPOSITORY / "README.md").read_text()
    assert [
        page.name for page in (REPOSITORY / "docs").glob("*.md") if page.name not in readme
    ] == []
