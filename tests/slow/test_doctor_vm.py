"""doctor on a real RDMA device, beside a program that shows what a fork does to a transfer."""

import json
import shutil

import pytest
from support import FORKGUARD, REPOSITORY, validate
from support.stacks import cached

# MPI takes long to start under emulation, so the guest hides it.
GUEST = """
    mount --bind /dev/null "$(realpath /usr/lib/*/libmpi.so.40)"
    try() {{
        ./fork_hazard "$2" touch >"$1.truth"
        {forkguard} doctor --timeout 120 --format json >"$1.json"
    }}
    try_cure() {{
        eval "$(grep -o '"\\(export\\|unset\\) [^"]*' "$1.json" | tr -d '"')"
        ./fork_hazard "$2" "$3" >"$1.cured"
    }}
    {cases}
"""
RESERVE_HUGE_PAGES = "echo 8 >/proc/sys/vm/nr_hugepages"


@pytest.fixture
def boot(sandbox, build):
    def run_cases(kernel, *cases):
        cached(f"rdma-vm-{kernel}")
        shutil.copy(build("fork_hazard.c", "fork_hazard", "-libverbs"), sandbox.directory)
        script = sandbox.write(
            "guest.sh", GUEST.format(forkguard=FORKGUARD, cases="; ".join(cases))
        )
        vm = [REPOSITORY / "scripts/rdma-vm", "--kernel", kernel, "--timeout", "600", "--"]
        sandbox.run(*vm, "bash", script, timeout=660)

    return run_cases


def read(sandbox, name):
    return (sandbox.directory / name).read_text()


def answer(sandbox, case):
    document = json.loads(read(sandbox, f"{case}.json"))
    validate(document, "doctor")
    (host,) = document["hosts"]
    return document, host, [item for item in host["libraries"] if item["name"] == "libibverbs"]


def test_a_kernel_without_copy_on_fork(sandbox, boot):
    boot(
        "5.10",
        "try ordinary anon",
        RESERVE_HUGE_PAGES,
        "try huge hugetlb",
        "try_cure huge hugetlb alive",
    )

    document, host, (verbs,) = answer(sandbox, "ordinary")
    assert "data=fresh after_child_exit=fresh child_end=ok" in read(sandbox, "ordinary.truth")
    assert (document["verdict"], host["kernel"]["copy_on_fork"]) == ("safe", False)
    assert (verbs["started"], verbs["proved"]) == (["rxe0"], False)
    assert any("huge pages" in note for note in host["notes"])

    document, host, (_, on_huge_page) = answer(sandbox, "huge")
    assert "data=STALE" in read(sandbox, "huge.truth")
    (finding,) = document["findings"]
    assert (finding["problem"], finding["severity"]) == ("fork-corrupts-memory", "error")
    assert document["verdict"] == "unsafe" and not on_huge_page["proved"]
    assert host["verdict_with_exports"] == "child-may-crash"
    assert "data=fresh" in read(sandbox, "huge.cured")


def test_a_kernel_with_copy_on_fork(sandbox, boot):
    boot(
        "6.1",
        RESERVE_HUGE_PAGES,
        "try huge hugetlb",
        "export RDMAV_FORK_SAFE=1",
        "try marked anon",
        "try_cure marked anon touch",
    )

    document, host, _ = answer(sandbox, "huge")
    assert "data=fresh after_child_exit=fresh child_end=ok" in read(sandbox, "huge.truth")
    assert (document["verdict"], document["findings"], host["notes"]) == ("safe", [], [])
    assert "verbs (domain opened)" in host["libraries"][0]["started"]

    document, host, (verbs,) = answer(sandbox, "marked")
    assert "child_end=SEGV" in read(sandbox, "marked.truth")
    (finding,) = document["findings"]
    assert (finding["problem"], finding["severity"]) == ("child-segfault", "warning")
    assert (document["verdict"], verbs["proved"]) == ("child-may-crash", True)
    assert document["variables"][0]["effect"] == "harmful"
    assert document["exports"] == ["unset RDMAV_FORK_SAFE"]
    assert "data=fresh after_child_exit=fresh child_end=ok" in read(sandbox, "marked.cured")
