"""Help, version, shell completion, colour, progress bars and closed pipes."""

import os
import pty
import subprocess

import pytest
from support import DATA, FORKGUARD, PACKAGE, PYTHON

from forkguard.cli.main import COMMANDS

SAMPLE = DATA / "samples/records-format-1"


def on_a_terminal(sandbox, *words, **environment):
    primary, secondary = pty.openpty()
    streams = {"stdin": subprocess.DEVNULL, "stdout": secondary, "stderr": secondary}
    process = sandbox.start(*words, env={"TERM": "xterm", **environment}, **streams)
    os.close(secondary)
    shown = b""
    with open(primary, "rb", 0) as terminal, pytest.raises(OSError, match="Input/output"):
        while True:
            shown += terminal.read(1 << 16)
    process.wait(30)
    return shown.decode()


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples(sandbox, command):
    result = sandbox.run(FORKGUARD, command, "--help")
    assert result.returncode == 0
    assert f"forkguard {command}" in result.stdout.partition("examples:")[2]


def test_version_by_either_name(sandbox):
    by_module = sandbox.run(PYTHON, "-m", "forkguard", "--version").stdout
    assert by_module == sandbox.run(FORKGUARD, "--version").stdout
    assert by_module.startswith("forkguard 0.")
    assert (PACKAGE / "py.typed").exists()


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("forkguard sta", ["stacks"]),
        ("forkguard run --kill", ["--kill-on-stall"]),
        ("forkguard run --mode ra", ["raise"]),
        ("forkguard report --format js", ["json"]),
        ("forkguard explain job.l", ["job.log"]),
    ],
)
def test_bash_completes(sandbox, typed, offered):
    sandbox.write("job.log", "")
    script = f"""
        eval "$(forkguard completion bash)"
        COMP_WORDS=({typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        $(complete -p forkguard | sed 's/.*-F //; s/ .*//'); echo "${{COMPREPLY[@]}}"
    """
    assert sandbox.run("bash", "-c", script).stdout.split() == offered


def test_colour_only_on_a_terminal_and_never_with_no_color(sandbox):
    report = [FORKGUARD, "report", SAMPLE]
    assert "\x1b[1;31merror:" in on_a_terminal(sandbox, *report)
    assert "\x1b" not in on_a_terminal(sandbox, *report, NO_COLOR="1")
    assert "\x1b" not in on_a_terminal(sandbox, *report, "--format", "json")
    assert "\x1b" not in sandbox.run(*report, env={"TERM": "xterm"}).stdout


@pytest.mark.parametrize(
    "words", [["report", SAMPLE], ["explain", DATA / "logs/healthy-efa-job.log"]]
)
def test_progress_bar_only_on_a_long_read_at_a_terminal(sandbox, words):
    def with_delay(seconds):
        """Set what counts as a long read, so that the machine's speed does not matter."""
        code = f"terminal._PROGRESS_DELAY_SECONDS = {seconds}; main.main()"
        return [PYTHON, "-c", f"from forkguard.cli import main, terminal; {code}", *words]

    assert "reading " in on_a_terminal(sandbox, *with_delay(0))
    assert "reading " not in on_a_terminal(sandbox, *with_delay(3600))
    assert sandbox.run(*with_delay(0)).stderr == ""


@pytest.mark.parametrize(
    "words", [["report", SAMPLE], ["--help"], ["run", "--help"], ["env"], ["completion", "zsh"]]
)
def test_quiet_on_a_closed_pipe(sandbox, words):
    reader, writer = os.pipe()
    os.close(reader)
    process = sandbox.start(FORKGUARD, *words, stdout=writer, env={"PYTHONUNBUFFERED": ""})
    os.close(writer)
    assert process.communicate(timeout=30)[1] == ""
