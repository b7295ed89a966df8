"""CPython's own test_subprocess, with every child spawned."""

import json

import pytest
from support import DATA, IMPORTABLE, python_with_own_tests

# The tests of CPython's test_subprocess that cannot pass here, and why.
CANNOT_APPLY = {
    "3.8": {},
    "3.9": {},
    "3.11": {"test__use_vfork": "asserts the default of the switch that we turn to force forks"},
}


@pytest.mark.parametrize("version", CANNOT_APPLY)
def test_cpythons_own_test_subprocess(sandbox, efa, version):
    command = [python_with_own_tests(version), DATA / "jobs/run_cpython_tests.py", "outcome.json"]
    sandbox.run(*efa, *command, env=IMPORTABLE, timeout=400)
    outcome = json.loads((sandbox.directory / "outcome.json").read_text())
    assert set(outcome["failed"]) <= set(CANNOT_APPLY[version])
    assert outcome["ran"] > 250
    assert outcome["spawned"] > 250
