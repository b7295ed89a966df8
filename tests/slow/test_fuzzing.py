"""A short, seeded run of scripts/fuzz."""

from support import PYTHON, TESTS


def test_damaged_input_breaks_no_reader_and_no_renderer(sandbox):
    env = {"PYTHONPATH": TESTS, "TMPDIR": sandbox.directory}
    result = sandbox.run(PYTHON, "-m", "fuzzing", 30, 1, env=env, timeout=300)
    assert result.returncode == 0
    assert result.stdout.endswith("\n0 failures\n")
