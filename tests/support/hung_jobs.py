"""Runs jobs whose children hang. An observer needs several seconds, so many jobs share one run."""

import json
import re
import shlex
import textwrap

from support import FORKGUARD, PYTHON, line_of, wait_until

PRELUDE = """\
import concurrent.futures, ctypes, multiprocessing, os, queue, signal, sys, threading, time

def ends_well(work):
    work()
    open(sys.argv[0] + ".done", "w").close()

def in_child(work):
    child = multiprocessing.get_context("fork").Process(target=ends_well, args=(work,))
    child.start()  # blame
    child.join()
    sys.exit(child.exitcode != 0)

def hold(lock, is_held):
    with lock:
        is_held.set()
        time.sleep(3)

def held_by_a_thread(lock):
    is_held = threading.Event()
    threading.Thread(target=hold, args=(lock, is_held)).start()  # holder
    is_held.wait()
    return lock

def after(seconds, action):
    signal.signal(signal.SIGALRM, lambda *_: action())
    signal.alarm(seconds)

"""


def write_job(sandbox, name, body):
    return sandbox.write(f"{name}.py", PRELUDE + textwrap.dedent(body))


def side_by_side(*commands):
    """Return one command that runs all of these at once. A path stands for a Python script."""
    lists = [command if isinstance(command, list) else [PYTHON, command] for command in commands]
    return ["sh", "-c", "".join(f"{shlex.join(map(str, words))} & " for words in lists) + "wait"]


def has_ended_well(job):
    return job.with_name(f"{job.name}.done").exists()


def start_logged(sandbox, *words, **options):
    """Return the process, and a function that gives all that it has printed so far."""
    log = sandbox.directory / "output"
    with log.open("w") as file:
        process = sandbox.start(*words, stdout=file, stderr=file, **options)
    return process, lambda: log.read_text(errors="replace")


def findings_by_file(sandbox):
    return {found["where"]["file"]: found for found in sandbox.report()["findings"]}


def wait_for_findings(sandbox, count, seconds=90):
    def written():
        texts = (path.read_bytes() for path in sandbox.out.glob("*.jsonl"))
        return sum(len(re.findall(rb'"type": ?"trip"', text)) for text in texts)

    wait_until(lambda: written() >= count, seconds)


def stacks_of(sandbox):
    return json.loads(sandbox.run(FORKGUARD, "stacks", "--format=json", sandbox.out).stdout)


def lines_of(finding):
    return [finding[key] and finding[key]["line"] for key in ("armed_at", "where", "tripped_at")]


def marked_lines(job, armed="# armed", forked="# blame"):
    return [line_of(job, marker) for marker in (armed, forked, "# tripped")]
