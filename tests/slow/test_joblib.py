"""joblib's own suite forks among threads and pools of every kind, and nothing in it deadlocks."""

from xml.etree import ElementTree

from support import PYTHON


def failures(sandbox, *guard, words=()):
    suite = ["-m", "pytest", "-q", "--junitxml=results.xml", "--pyargs", "joblib", *words]
    suite += ["-k", "not test_error_capture"]  # It can hang in Pool.terminate, with no guard too.
    result = sandbox.run(*guard, PYTHON, *suite, timeout=900)
    assert "fork-deadlock" not in result.stdout + result.stderr
    cases = list(ElementTree.parse(sandbox.directory / "results.xml").iter("testcase"))
    assert len(cases) > 1000
    return {
        case.get("name") for case in cases if {"failure", "error"} & {part.tag for part in case}
    }


def test_its_suite_has_no_finding_and_no_new_failure(sandbox):
    plain = failures(sandbox)
    assert failures(sandbox, *sandbox.guarded()) <= plain
    report = sandbox.report()
    assert report["findings"] == []
    assert "child-may-hang" in [fork["verdict"] for fork in report["forks"]]
    assert failures(sandbox, words=["--forkguard"]) <= plain
