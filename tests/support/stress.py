"""Runs the cases of data/native/stress.c under each guard. The slow suite uses this too."""

import os
import random
import re
import shutil
import signal
import subprocess
import time

import pytest

from support import FORKGUARD, PYTHON, efa_stack, wait_until

IS_SANITIZED = "SHIM_IS_SANITIZED" in os.environ
SEED = int(os.environ.get("STRESS_SEED", "1"))

# The flags of `run`, and the fabric's function that arms a handler. Under "log" an aborting
# handler would end the job, as it does without forkguard.
GUARDS = {
    "log": (["--mode", "log"], None),
    "log-armed": (["--mode", "log"], "arm_harmless_handler"),
    "fix": (["--mode", "fix"], None),
    "fix-armed": (["--mode", "fix"], "fi_getinfo"),
    "fix-real": (["--mode", "fix"], "fi_getinfo"),
    "watch-armed": (["--mode", "fix", "--watch"], "fi_getinfo"),
}
CASES = [
    "among_threads",
    "in_signal_handler",
    "in_constructor",
    "in_fork_handler",
    "on_deep_stack",
    "on_small_stack",
    "on_small_signal_stack",
    "without_descriptors",
    "without_memory",
]
SIGNAL_STACK_ROOM = 32768 if IS_SANITIZED else 5120

IN_PYTHON = """
    import ctypes, os, sys
    words = [os.fsencode(word) for word in sys.argv[1:]]
    sys.exit(ctypes.CDLL(sys.argv[1]).main(len(words), (ctypes.c_char_p * len(words))(*words)))
"""

each_guard = pytest.mark.parametrize("guard", GUARDS)


class Rig:
    def __init__(self, sandbox, build, fake_libfabric):
        self.sandbox = sandbox
        self._fake_libfabric = fake_libfabric("1.18.0")
        self._build = build
        plugin = build("stress.c", "plugin.so", "-DPLUGIN", "-shared", "-fPIC")
        for number in range(4):
            shutil.copy(plugin, sandbox.directory / f"plugin{number}.so")
        sandbox.environment["LIBRARIES"] = str(sandbox.directory / "plugin")
        sandbox.environment["ROOM"] = str(SIGNAL_STACK_ROOM)

    def job(self, case, count, in_python=False):
        flags = "-pthread", "-Wl,-z,now"
        if not in_python:
            return [self._build("stress.c", "stress", *flags), case, SEED, count]
        library = self._build("stress.c", "libstress.so", "-shared", "-fPIC", *flags)
        return [PYTHON, "-S", self.sandbox.write("host.py", IN_PYTHON), library, case, SEED, count]

    def guarded(self, guard):
        flags, arm = GUARDS[guard]
        is_real = guard.endswith("real")
        fabric = "libfabric.so.1" if is_real else self._fake_libfabric
        arming = ["env", f"FABRIC={fabric}", f"ARM={arm}"] if arm else []
        stack = efa_stack() if is_real else []
        return [*stack, *arming, FORKGUARD, "run", "--out", self.sandbox.out, *flags, "--"]

    def command(self, guard, case, count):
        """Only a Python or an MPI program gets a watchdog."""
        return [*self.guarded(guard), *self.job(case, count, in_python="watch" in guard)]

    def run(self, guard, case, count, around=()):
        result = self.sandbox.run(*around, *self.command(guard, case, count), timeout=300)
        assert result.returncode == 0
        return result

    def forks(self):
        """How many forks the first process to fork has recorded, and what was done about them."""
        forks = self.sandbox.records("fork")
        first = [fork for fork in forks if fork["pid"] == forks[0]["pid"]]
        (path,) = self.sandbox.out.glob(f"*-{forks[0]['pid']}-*.jsonl")
        counts = {str(fork["site"]): 1 for fork in first}
        counts.update(re.findall(r'"site":(\d+),"count":(\d+)', path.read_text()))
        return sum(map(int, counts.values())), {fork["action"] for fork in forks}


def expected_action(guard):
    return "skipped" if GUARDS[guard][1] == "fi_getinfo" else "logged"


def check_case(rig, guard, case, count):
    """The count must be a multiple of 6: some cases fork twice per round, and some three times."""
    if IS_SANITIZED and case == "on_small_stack":
        pytest.skip("the sanitizer's own frames need more")
    rig.run(guard, case, count)
    if case != "without_memory":  # Writing a record needs memory.
        assert rig.forks() == (count, {expected_action(guard)})


def check_growth(rig, guard, count):
    result = rig.run(guard, "measuring_growth", count)
    lines = re.findall(r"^size: .*", result.stderr, re.M)
    sizes = [[int(number) for number in re.findall(r"\d+", line)] for line in lines]
    (*early, early_kib), (*late, late_kib) = sizes[2], sizes[10]
    assert late == early, "descriptors, mappings and address space"
    assert late_kib <= early_kib + 16
    assert rig.forks() == (count, {expected_action(guard)})
    assert sum(path.stat().st_size for path in rig.sandbox.out.glob("*.jsonl")) < 24_000


def check_sigkill(rig, guard, rounds):
    sandbox, moments = rig.sandbox, random.Random(SEED)
    progress = sandbox.directory / "progress"
    for _ in range(rounds):
        shutil.rmtree(sandbox.out, ignore_errors=True)
        with progress.open("w") as file:
            job = sandbox.start(
                *rig.command(guard, "until_killed", 1), stdout=subprocess.DEVNULL, stderr=file
            )
        wait_until(lambda: "\1\1" in progress.read_text())
        time.sleep(moments.random() ** 3 / 5)
        os.kill(first_forker(sandbox), signal.SIGKILL)
        assert job.wait(60) == 128 + signal.SIGKILL
        begun = progress.read_text().count("\1")
        recorded = sum(fork["count"] for fork in sandbox.report()["forks"])
        assert (begun - 1) / 1.125 - 1 <= recorded <= begun


def first_forker(sandbox):
    (path,) = (path for path in sandbox.out.glob("*.jsonl") if '"type":"fork"' in path.read_text())
    return int(path.stem.split("-")[-2])
