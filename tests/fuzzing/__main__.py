"""Gives each target its share of the time, and keeps the input of each new kind of failure."""

import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import jinja2
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from fuzzing.targets import TARGETS

MEMORY = 2 << 30
CPU_SECONDS_OF_A_CASE = 10


class TooSlow(BaseException):
    """A BaseException, so that `except Exception` cannot swallow it."""


def raise_too_slow(*_):
    raise TooSlow


def compile_templates_once():
    """Compiling would take nine tenths of each case."""
    compiled, compile_uncached = {}, jinja2.Environment.compile

    def compile_cached(environment, source, *more):
        if source not in compiled:
            compiled[source] = compile_uncached(environment, source, *more)
        return compiled[source]

    jinja2.Environment.compile = compile_cached


def try_case(target, rng, workspace, failures):
    case = workspace / "case"
    case.mkdir()
    os.chdir(case)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_OF_A_CASE)
    try:
        target(rng, case)
    except (Exception, TooSlow) as error:
        signal.setitimer(signal.ITIMER_PROF, 0)
        frames = traceback.extract_tb(error.__traceback__)
        last = [frame for frame in frames if "/forkguard/" in frame.filename] or frames
        kind = type(error), last[-1].filename, last[-1].lineno
        if kind not in failures:
            failures.add(kind)
            kept = case.rename(workspace / f"failure-{len(failures)}")
            print(f"{kept}: {error!r:.300}\n{''.join(traceback.format_list(last[-3:]))}")
    signal.setitimer(signal.ITIMER_PROF, 0)
    os.chdir(workspace)
    shutil.rmtree(case, ignore_errors=True)


def fuzz(target, seconds, first_seed, workspace, failures):
    """Return the number of cases."""
    deadline, cases = time.monotonic() + seconds, 0

    @settings(
        max_examples=50,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=True))
    def batch(rng):
        nonlocal cases
        if not cases or time.monotonic() < deadline:
            cases += 1
            try_case(target, rng, workspace, failures)

    while not cases or time.monotonic() < deadline:
        seed(f"{first_seed} {cases}")(batch)()
    return cases


def main(seconds="60", first_seed=None, *names):
    if not seconds.isdecimal() or not set(names) <= set(TARGETS):
        return f"usage: scripts/fuzz [SECONDS [SEED [{' | '.join(TARGETS)}]...]]"
    first_seed = first_seed or str(random.randrange(10**6))
    print(f"seed {first_seed}", flush=True)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    compile_templates_once()
    signal.signal(signal.SIGPROF, raise_too_slow)
    workspace, failures = Path(tempfile.mkdtemp(prefix="forkguard-fuzz-")), set()
    chosen = {name: TARGETS[name] for name in names or TARGETS}
    shares = sum(share for _, share in chosen.values())
    for name, (target, share) in chosen.items():
        cases = fuzz(target, int(seconds) * share / shares, first_seed, workspace, failures)
        print(f"{name}: {cases:,} cases", flush=True)
    if not failures:
        shutil.rmtree(workspace)
    print(f"{len(failures)} failures")
    return int(bool(failures))


sys.exit(main(*sys.argv[1:]))
