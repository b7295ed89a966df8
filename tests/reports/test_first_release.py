"""What the first release (commit d4517c5) stored must still open, with nothing lost.

That release wrote the files in data/samples/first-release, on real jobs. reports.json is its
`report --format json` for each run, without the keys that hold wording, libraries or addresses.
"""

import json
import shutil

import pytest
from support import DATA, FORKGUARD, PYTHON

SAMPLES = DATA / "samples/first-release"
REPORTS = json.loads((SAMPLES / "reports.json").read_text())


def restricted_to(old, new):
    """Return `new` without the keys that `old` lacks, since later releases may add keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: restricted_to(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(restricted_to, old, new))
    return new


@pytest.mark.parametrize("run", REPORTS)
def test_its_records_give_the_same_report(sandbox, run):
    shutil.copytree(SAMPLES / run, sandbox.out)
    report = sandbox.report()
    assert restricted_to(REPORTS[run], report) == REPORTS[run]
    assert report["notes"] == []
    assert all(finding["evidence"] and finding["fixes"] for finding in report["findings"])
    assert sandbox.records("process")  # This also checks every line against the schema.


def test_its_baseline_accepts_the_findings_that_it_was_written_for(sandbox):
    report = sandbox.report(SAMPLES / "forks", "--baseline", SAMPLES / "baseline.json")
    assert [finding["accepted"] for finding in report["findings"]] == ["the baseline"] * 3
    assert report["stale"] == []


def test_its_profile_still_predicts_the_abort(sandbox):
    job = sandbox.script("import forkguard; forkguard.mark_hazard(); reap(os.fork())")
    sandbox.run(*sandbox.guarded_with("--assume", SAMPLES / "cluster.json"), PYTHON, job)
    finding = sandbox.finding()
    assert (finding["verdict"], finding["assumed"]) == ("will-abort", "cluster")
    assert "libfabric 1.11.0" in str(finding["evidence"])


def test_its_bundle_is_updated_in_place(sandbox):
    manifest = sandbox.write("fg/forkguard-bundle.json", "")
    shutil.copyfile(SAMPLES / manifest.name, manifest)
    for name in json.loads(manifest.read_text())["files"]:
        sandbox.write(f"fg/{name}", "old")
    assert sandbox.run(FORKGUARD, "bundle", "fg").returncode == 0
    files = [path for path in manifest.parent.rglob("*") if path.is_file()]
    assert [path for path in files if path.read_bytes() == b"old"] == []
    assert sandbox.run("fg/bin/forkguard", "report", SAMPLES / "forks").returncode == 1
