"""forkguard reads the fork-safe variables as each library does."""

import json

import pytest
from support import PYTHON

from forkguard.catalogue import variables

FORK_SAFE, CXI_SAFE, EFA_SAFE = (
    {"RDMAV_FORK_SAFE": 1},
    {"CXI_FORK_SAFE": 1},
    {"FI_EFA_FORK_SAFE": 1},
)


def check_under_profile(sandbox, fields, env):
    """Return check()'s verdict and evidence, as one line."""
    profile = {"format": 1, "python": "3.9", "rdma_device": True, **fields}
    guard = sandbox.guarded_with("--assume", sandbox.write("site.json", json.dumps(profile)))
    code = "import forkguard as f; f.mark_hazard(); a = f.check(); print(a.verdict, *a.evidence)"
    return sandbox.run(*guard, PYTHON, "-c", code, env=env).stdout


@pytest.mark.parametrize(
    ("value", "is_on"), [("ON", True), ("Yes", True), ("y", False), ("10", False)]
)
def test_fi_efa_fork_safe_takes_libfabrics_true_words(sandbox, value, is_on):
    fields = {"verdict": "will-abort", "libfabric": "1.15.0"}
    answer = check_under_profile(sandbox, fields, {"FI_EFA_FORK_SAFE": value})
    assert answer.split()[0] == ("child-may-crash" if is_on else "will-abort")


@pytest.mark.parametrize(
    ("fields", "env", "verdict"),
    [
        ({"verdict": "unsafe"}, {"RDMAV_FORK_SAFE": 0}, "unsafe"),
        ({"verdict": "will-abort", "libfabric": "1.11.0"}, {"RDMAV_FORK_SAFE": 0}, "unsafe"),
        ({"verdict": "unknown", "copy_on_fork_unknown": True}, FORK_SAFE, "child-may-crash"),
        ({"verdict": "unknown", "slingshot": True}, CXI_SAFE, "child-may-crash"),
        (
            {"verdict": "child-may-crash", "libfabric": "2.2", "efa": True, "copy_on_fork": True},
            EFA_SAFE,
            "child-may-crash",
        ),
    ],
    ids=str,
)
def test_a_profile_reads_the_variables_as_the_libraries_do(sandbox, fields, env, verdict):
    answer = check_under_profile(sandbox, fields, env)
    assert answer.split()[0] == verdict and "FI_EFA_FORK_SAFE" not in answer


@pytest.mark.parametrize(
    ("name", "value", "stack", "effect"),
    [
        ("RDMAV_FORK_SAFE", "0", {}, "harmful"),
        ("RDMAV_FORK_SAFE", "no", {}, None),
        ("IBV_FORK_SAFE", "false", {}, None),
        ("RDMAV_HUGEPAGES_SAFE", "1", {}, "harmful"),
        ("RDMAV_HUGEPAGES_SAFE", "1", {"copy_on_fork": True}, None),
        (
            "RDMAV_HUGEPAGES_SAFE",
            "1",
            {"copy_on_fork": True, "libfabrics": ((1, 13, 0),)},
            "harmful",
        ),
        ("RDMAV_HUGEPAGES_SAFE", "1", {"copy_on_fork": True, "rdma_cores": ((34, 0),)}, "harmful"),
        ("FI_EFA_FORK_SAFE", "1", {}, None),
        ("FI_EFA_FORK_SAFE", "1", {"copy_on_fork": True}, "useless"),
        ("CXI_FORK_SAFE", "1", {"has_slingshot": True, "has_huge_pages": True}, "harmful"),
        ("FI_CXI_FORK_SAFE", "1", {}, "useless"),
    ],
    ids=str,
)
def test_doctors_remarks_follow_the_libraries(name, value, stack, effect):
    environment = {"FI_EFA_FORK_SAFE": "1", name: value}
    on_efa = variables.Stack(environment, ((2, 2, 0),), ((44, 0),), has_rdma=True, has_efa=True)
    remarks = variables.remarks(on_efa._replace(**stack))
    assert {remark.name: remark.effect for remark in remarks}.get(name) == effect
