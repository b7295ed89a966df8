"""No secret of the job's gets into a record, a message or a report."""

import io
import json
import random
import re
import shutil
import sysconfig
import tokenize
from pathlib import Path

import pytest
from support import DATA, FORKGUARD, PYTHON

from forkguard._util.masking.logs import masked
from forkguard._util.masking.source import elided

SECRET = "swordfish"  # A secret that looks like any other word.
FORMATS = ["text", "json", "html", "junit", "sarif", "github", "markdown"]
LITERALS = DATA / "samples/literals"

SOURCE_LINES = {
    'run("wandb login swordfish")': 'run("wandb login ...")',
    'run("docker login -u me -p swordfish")': 'run("docker login -u ...")',
    'run(["mysql", "-pswordfish"])': 'run(["...", "..."])',
    'run(["git", "--token=swordfish", "-v"])': 'run(["git", "--token=...", "-v"])',
    "run(password=b'swordfish')  # swordfish": "run(password=b'...')",
    'run("""swordfish "swordfish" #""", 1)': 'run("""...""", 1)',
    r'run("swordfish\" swordfish", "\\", 2)': 'run("...", "...", 2)',
    'run(f"echo {run.__name__:\'^9} swordfish")': 'run(f"...',
    'run(["git", "rev-parse"], "fork", "")': 'run(["git", "rev-parse"], "fork", "")',
}


def run_forking_lines(sandbox, text, *options):
    sandbox.script("run = lambda *a, **k: reap(os.fork())", "site-packages/tool.py")
    sandbox.write(".git/HEAD", "")
    guard = sandbox.guarded_with("--assume", "efa", *options)
    environment = {"PYTHONPATH": "site-packages", "ANY_VARIABLE": SECRET}
    return sandbox.run(*guard, PYTHON, sandbox.write("job.py", text), SECRET, env=environment)


def every_format(sandbox, *command):
    options = ["-v", "--fail-on=never", "--format"]
    results = [sandbox.run(FORKGUARD, *command, *options, form) for form in FORMATS]
    assert [result.returncode for result in results] == [0] * len(FORMATS)
    return "".join(result.stdout + result.stderr for result in results)


@pytest.mark.long
def test_literals_and_comments_are_neither_stored_nor_printed(sandbox):
    start = "import forkguard; from tool import run; forkguard.mark_hazard()"
    neighbour = ['key = """', SECRET, '"""']  # The HTML report quotes the lines around a fork.
    result = run_forking_lines(sandbox, "\n".join([start, *neighbour, *SOURCE_LINES]), "--watch")
    assert [fork["source"] for fork in sandbox.records("fork")] == list(SOURCE_LINES.values())
    assert 'run("wandb login ...")' in result.stderr

    sandbox.run(FORKGUARD, "report", sandbox.out, "--write-baseline", "known.json")
    stored = [*sandbox.out.rglob("*.jsonl"), sandbox.directory / "known.json"]
    printed = every_format(sandbox, "report", sandbox.out)
    assert "key = " in printed
    assert SECRET not in "".join([result.stderr, printed, *map(Path.read_text, stored)])


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ('f"{env.get("KEY", "swordfish")}" + x', 'f"..." + x'),
        ('f"{{" + x + "swordfish"', 'f"..." + x + "..."'),
        ('if"{" in x: y', 'if"..." in x: y'),
        ("run('''echo\nswordfish # x\n''', y)", "run('''...\n'''...\n'''...''', y)"),
        ('run("echo \\\nswordfish", y)', 'run("...\n"...", y)'),
        ("x = 1  # it's\ny = 'swordfish'", "x = 1\ny = '...'"),
        ('run("cut in the mid...', 'run("...'),
    ],
)
def test_where_a_literal_ends(source, shown):
    assert elided(source) == shown
    assert elided(shown.rpartition("\n")[2]) == shown.rpartition("\n")[2]


def literals_and_comments(source):
    """Yield the start and end of each. From 3.12 an f-string is several tokens."""
    starts = []
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        kind = tokenize.tok_name[token.type]
        if kind.endswith("STRING_START"):
            starts.append(token.start)
        elif kind.endswith("STRING_END"):
            yield starts.pop(), token.end
        elif kind in ("STRING", "COMMENT"):
            yield token.start, token.end


@pytest.mark.parametrize("module", ["argparse", "dataclasses", "subprocess", "tokenize"])
def test_only_code_is_kept_as_pythons_tokenizer_sees_it(module):
    source = Path(sysconfig.get_path("stdlib"), f"{module}.py").read_text()
    lines = source.split("\n")
    for (first, first_column), (last, last_column) in literals_and_comments(source):
        for number in range(first, last + 1):
            line = lines[number - 1]
            start = first_column if number == first else 0
            end = last_column if number == last else len(line)
            inside = re.sub(r"[a-z]{3}", "@@@", line[start:end])
            lines[number - 1] = line[:start] + inside + line[end:]
    shown = elided("\n".join(lines))
    assert "@@@" not in shown
    assert shown.count("self.") == "\n".join(lines).count("self.")


@pytest.mark.long
def test_the_shim_and_python_elide_alike(sandbox):
    pieces = ['"', '"', "'", '"""', "'''", "\\", "#", "{", "}", "{{", "f", "rf", "if", "t", "é"]
    pieces += [" ", " ", "\t", "=", "\n", "\r\n", "\r", "git", "-p", "--x-y", "-", "1", SECRET]
    generator, expected = random.Random(1), {}
    for number in range(900):
        path = sandbox.directory / f"{number}.py"
        path.write_bytes("".join(generator.choices(pieces, k=generator.randrange(1, 30))).encode())
        lines = elided(path.read_text().replace("\t", " ")).split("\n")
        line = generator.randrange(len(lines))
        expected[str(path), line + 1] = lines[line].lstrip(" ")
    job = f"""
        for file, line in {list(expected)}:
            exec(compile("\\n" * (line - 1) + "child = os.fork()", file, "exec"))
            reap(child)
    """
    sandbox.guard(PYTHON, "-S", sandbox.script(job))
    forks = [json.loads(line) for path in sandbox.out.glob("*.jsonl") for line in path.open()]
    forks = [fork for fork in forks if fork["type"] == "fork"]
    quoted = {(f["where"]["file"], f["where"]["line"]): f["source"] or "" for f in forks}
    assert quoted == expected
    assert [elided(line) for line in quoted.values()] == list(quoted.values())


@pytest.mark.parametrize("sample", ["records-format-1", "records-format-1-stall"])
def test_stored_records_are_elided_as_they_are_read(sandbox, sample):
    shutil.copytree(DATA / "samples" / sample, sandbox.out)
    line = json.dumps(f'run("wandb login {SECRET}")  # {SECRET}')
    for path in sandbox.out.glob("*.jsonl"):
        text = re.sub(r'(?<="source":)"(?:\\.|[^"])+"', lambda _: line, path.read_text())
        path.write_text(text)
    printed = every_format(sandbox, "report", sandbox.out)
    assert 'run("wandb login ...")' in printed
    assert SECRET not in printed


def test_stored_baseline_with_literals_still_matches_and_keeps_its_reasons(sandbox):
    stored = json.loads((LITERALS / "baseline-format-1.json").read_text())
    for number, entry in enumerate(stored["findings"]):
        entry["reason"] = f"reason {number}"
    known = sandbox.write("known.json", json.dumps(stored))
    job = (LITERALS / "job.py.txt").read_text()
    run_forking_lines(sandbox, job)
    report = sandbox.report(sandbox.out, "--baseline", known)
    assert [finding["accepted"] for finding in report["findings"]] == ["the baseline"] * 7

    sandbox.run(FORKGUARD, "report", sandbox.out, "--write-baseline", known)
    assert "made-up" not in known.read_text()
    assert len(set(re.findall(r"reason \d", known.read_text()))) == 7

    run_forking_lines(sandbox, job.replace("run(", 'run("ls")\nrun(', 1))
    findings = sandbox.report(sandbox.out, "--baseline", known)["findings"]
    assert [finding["source"] for finding in findings if not finding["accepted"]] == ['run("ls")']


def test_stale_entries_and_fingerprints_hold_nothing_of_a_literal(sandbox):
    start = "import forkguard; from tool import run; forkguard.mark_hazard()\n"
    options = ["--baseline", LITERALS / "baseline-format-1.json", "--format"]
    fingerprints = []
    for key in ("first", "second"):
        run_forking_lines(sandbox, f"{start}run(key='{key}')")
        sarif = json.loads(sandbox.run(FORKGUARD, "report", sandbox.out, *options, "sarif").stdout)
        fingerprints.append(sarif["runs"][0]["results"][0]["partialFingerprints"])
    assert fingerprints[0] == fingerprints[1]
    text = sandbox.run(FORKGUARD, "report", sandbox.out, *options, "text").stdout
    assert (text.count("stale:"), "made-up" in text) == (7, False)


def test_late_install_quotes_no_literal(sandbox, fake_libfabric):
    job = f"""
        import ctypes; ctypes.CDLL("{fake_libfabric("1.13.0")}"); key = "{SECRET}"
        import forkguard; from forkguard._job import late_install
        forkguard.install(); print(late_install.line_to_move_above())
    """
    result = sandbox.run(PYTHON, sandbox.write("job.py", job))
    assert result.stdout == 'job.py:2 (import ctypes; ctypes.CDLL("..."); key = "...")\n'


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("Command '['wandb', 'login', 'swordfish']' returned non-zero exit status 1.", None),
        ("Command 'aws configure set key swordfish' timed out after 3 seconds", "aws *** *** ***"),
        ("Command 'X=swordfish ./go' died with <Signals.SIGABRT: 6>.", "died with <Signals"),
        ("  cmdline: git clone https://swordfish@example.invalid/r", "git clone ***"),
        ("+ docker login -u me -p swordfish example.invalid", "-p *** example.invalid"),
        ("failed: wandb login swordfish", None),
        ("curl -u me:swordfish -H 'Authorization: Basic swordfish'", None),
        ("403 for url: https://example.invalid/o?a=1&X-Amz-Signature=swordfish", "/o?a=***&X-Amz"),
        ("cannot reach redis://:swordfish@example.invalid", "redis://***@example.invalid"),
        ("cannot reach https://me:a/swordfish@example.invalid/r", "https://***@example"),
        ("mpirun -x WANDB_KEY=swordfish -x DB_PASS=swordfish python", "*** python"),
        ("bad settings: password=b'the swordfish', lr=1", "password=b'***', lr=1"),
        (r"bad settings: {\"token\": \"swordfish\"}", None),
        ("['up', '--hf-token', 'swordfish']", None),
        ("Incorrect API key provided: swordfish", None),
        ("invalid token 'swordfish7'.", "invalid token '***'."),
        ("hf_swordfishswordfish and eyJswordfishswordfish.swordfish", "hf_*** and eyJ***"),
        ("no such run: swordfish1swordfish2swordfish", "no such run: ***"),
    ],
)
def test_log_lines_are_masked(line, shown):
    assert SECRET not in masked(line)
    assert (shown or line.replace(SECRET, "***")) in masked(line)


@pytest.mark.parametrize(
    "line",
    [
        "SyntaxError: unexpected token: foo",
        "Unexpected token '<' in JSON at position 0",
        "ValueError: max_tokens=5 is too few for tokenizer: bert-base-uncased",
        "NoCredentialsError: Unable to locate credentials",
        "Timed out for key: store_based_barrier_key:1 (world_size=2, timeout=0:30:00)",
        "#3 _ZN5torch8autograd6Engine17evaluate_functionERSt10shared_ptr at 0x00007f3a12c00000",
        "gpu-st-p4d-24xlarge-12:512 NCCL WARN cannot reach http://node7:8080/a@b",
    ],
)
def test_ordinary_log_lines_stay_readable(line):
    assert masked(line) == line


def test_explain_masks_a_long_line_before_it_cuts_it(sandbox):
    arguments = ", ".join([repr(SECRET)] * 40)
    log = f"""\
        Traceback (most recent call last):
          File "/job/train.py", line 3, in <module>
            run("wandb login {SECRET}")
        subprocess.CalledProcessError: Command '['up', '--all', {arguments}]' returned 1.
    """
    printed = every_format(sandbox, "explain", sandbox.write("job.log", log))
    assert "CalledProcessError: Command '['up', '--all', '***'" in printed
    assert SECRET[:5] not in printed
    assert masked(f"password='{SECRET} {SECRET}' is wrong", 14, 33) == "***' is"


def test_doctor_shows_no_other_variables(sandbox):
    result = sandbox.run(FORKGUARD, "doctor", "--format", "json", env={"MY_TOKEN": SECRET})
    assert json.loads(result.stdout)["schema"] == 1
    assert SECRET not in result.stdout
