"""Verdicts on kernels, adapters and libraries that we cannot run, played by fake libraries.

The marks, the forks and the crashes are real. The corruption of registered memory is not.
"""

import json
from typing import NamedTuple

import pytest
from support import FORKGUARD, JOBS, PYTHON, place, validate, where

pytestmark = pytest.mark.namespaces

JOB = JOBS / "simulated_job.py"
VERBS, NCCL, UCX, CXI = "libibverbs.so.1", "libnccl.so.2", "libuct_ib.so", "libcxi.so.1"
EFA, EFA_1_13_0, EFA_1_12 = "libfabric.so.1.28.0", "libfabric.so.1.16.0", "libfabric.so.1.15.1"
INTEL_EFA = "libfabric.so.1"
LIBRARIES = {
    "kernel.so": ["-DKERNEL"],
    "libibverbs.so.1.14.44.0": ["-DVERBS", f"-Wl,-soname,{VERBS}"],
    "libmlx5.so.1": ["-DPROVIDER"],
    **{name: ["-DCALLER=register_memory"] for name in (NCCL, "librccl.so.1", UCX)},
    "horovod.so": ["-DCALLER=ncclIbRegMr"],
    **{name: ["-DCXI"] for name in (CXI, "static-cxi.so")},
    **{name: ["-DFABRIC=0x2000200"] for name in (EFA, INTEL_EFA)},
    EFA_1_13_0: ["-DFABRIC=0x1000d00"],
    EFA_1_12: ["-DFABRIC=0x1000c01"],
}


class Host(NamedTuple):
    release: str
    netlink: str
    nodes: str = "infiniband/uverbs0"
    ib_core: str = ""  # its taint, "built-in" or "hidden"
    tainted: int = 0

    def mounts(self):
        module = {"hidden": "true", "built-in": "mkdir /sys/module/ib_core"}.get(
            self.ib_core,
            f"mkdir /sys/module/ib_core; echo {self.ib_core} >/sys/module/ib_core/taint",
        )
        return f"""
            mkdir -p dev; mount --rbind /dev dev; mount -t tmpfs dev /dev; mkdir /dev/shm
            ln -s "$PWD/dev/null" "$PWD/dev/urandom" /dev/
            for node in {self.nodes}; do mkdir -p "$(dirname /dev/$node)"; touch /dev/$node; done
            mount -t tmpfs modules /sys/module; {module}
            echo {self.tainted} >tainted; mount --bind tainted /proc/sys/kernel/tainted"""


OLD, NEW = Host("5.4.0", "silent"), Host("5.15.0", "yes")
OFED = Host("5.4.0", "yes", ib_core="OE", tainted=12288)
SLINGSHOT = Host("5.14.21", "absent", "cxi0", "hidden")
OLD_SLINGSHOT = SLINGSHOT._replace(release="5.3.18")
HUGE, FORK_SAFE, CXI_SAFE = {"SIM_HUGE_KIB": 2048}, {"RDMAV_FORK_SAFE": 1}, {"CXI_FORK_SAFE": 1}
EFA_SAFE = {"FI_EFA_FORK_SAFE": 1}


@pytest.fixture(scope="module")
def libraries(build, tmp_path_factory):
    directory = tmp_path_factory.mktemp("simulated")
    for name, flags in LIBRARIES.items():
        built = build("simulated_rdma.c", name, "-shared", "-fPIC", "-pthread", *flags, "-ldl")
        (directory / name).symlink_to(built)
    (directory / VERBS).symlink_to("libibverbs.so.1.14.44.0")
    return directory


@pytest.fixture
def on(sandbox, libraries):
    def run(host, *command, env=None, library_path=libraries):
        simulation = [
            f"LD_PRELOAD={libraries}/kernel.so",
            f"LD_LIBRARY_PATH={library_path}",
            f"SIM_RELEASE={host.release}",
            f"SIM_NETLINK={host.netlink}",
            f"SIM_CXI=/dev/{host.nodes.split()[-1]}",
        ]
        namespace = sandbox.in_mount_namespace(host.mounts())
        return sandbox.run(*namespace, "env", *simulation, *command, env=env)

    return run


@pytest.fixture
def job(sandbox, on):
    """Return, for each fork, check()'s verdict and what became of the child."""

    def run(host, steps, mode="raise", env=None):
        guard = sandbox.guarded(mode) if mode else []
        run.result = on(host, *guard, PYTHON, JOB, *steps.split(), "fork", env=env)
        return ", ".join(run.result.stdout.splitlines())

    return run


def words(finding, key):
    return "\n".join(finding[key])


@pytest.mark.parametrize(
    ("host", "env", "expected"),
    [
        (OLD, {}, "unsafe refused"),
        (OFED, {}, "unknown ran"),
        (OFED._replace(release="5.11.0"), {}, "safe ran"),
        (OFED._replace(release="5.11.0"), HUGE, "unknown ran"),
        (OFED._replace(release="5.12.0"), HUGE, "safe ran"),
        (OFED._replace(ib_core="hidden"), {}, "unknown ran"),
        (OFED._replace(ib_core="hidden", tainted=0), {}, "safe ran"),
        (OFED._replace(ib_core="built-in"), {}, "safe ran"),
        (OFED._replace(ib_core="E"), {}, "safe ran"),
        (Host("4.18.0-513.el8", "denied"), {}, "unknown ran"),
        (Host("5.10.0", "silent"), HUGE, "unsafe refused"),
        (Host("5.15.0", "denied"), HUGE, "safe ran"),
    ],
    ids=str,
)
def test_copy_on_fork_is_trusted_only_from_an_in_tree_driver(job, host, env, expected):
    assert job(host, UCX, env=env) == expected


@pytest.mark.parametrize(
    ("host", "steps", "expected"),
    [
        (OLD, f"{UCX}:open fork thread", "safe ran, unknown ran"),
        (OLD, f"{UCX}:ask {UCX}:open thread", "child-may-hang ran"),
        (NEW, f"{UCX}:open thread", "child-may-hang ran"),
    ],
    ids=str,
)
def test_another_thread_may_register_memory_during_the_fork(job, host, steps, expected):
    assert job(host, steps) == expected


def test_under_mlnx_ofed_no_protection_is_given_up(sandbox, job):
    assert job(OFED, UCX, "log", FORK_SAFE) == "child-may-crash ran"
    assert "MLNX_OFED" in words(sandbox.finding(), "evidence")
    assert "unset" not in words(sandbox.finding(), "fixes")
    assert job(OFED, EFA_1_12, "fix") == "will-abort refused"
    assert job(NEW, EFA_1_12, "fix") == "will-abort ran"


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (f"{NCCL}:ask {NCCL}", "unknown ran"),
        ("librccl.so.1:ask librccl.so.1", "unknown ran"),
        ("horovod.so:ask horovod.so", "unknown ran"),
        (f"{UCX}:ask {NCCL}", "unknown ran"),
        (f"{NCCL}:ask {NCCL}:600", "unknown ran"),
        (f"{NCCL}:ask {NCCL}:600 {UCX}:shared", "child-may-crash refused"),
        (f"{NCCL}:ask {UCX}:shared {NCCL}:600", "child-may-crash refused"),
        (f"{NCCL}:ask {NCCL} fork {UCX}:shared", "unknown ran, child-may-crash refused"),
        (f"{NCCL}:ask {NCCL} {EFA}:shared fork deregister", "child-may-crash refused, unknown ran"),
        (f"{UCX}:ask {UCX} child", "safe ran"),
    ],
)
def test_only_current_marks_that_are_not_nccls_stop_a_fork(job, steps, expected):
    assert job(NEW, steps) == expected


@pytest.mark.parametrize("host", [OLD, NEW], ids=str)
@pytest.mark.parametrize("mode", ["fix", "abort"])
def test_a_healthy_nccl_job_runs_and_gets_nccls_advice(sandbox, job, host, mode):
    assert job(host, f"{NCCL}:ask {NCCL}", mode, FORK_SAFE) == "unknown ran"
    finding = sandbox.finding()
    assert (finding["severity"], "NCCL" in finding["title"]) == ("warning", True)
    fixes = words(finding, "fixes")
    assert "rdma-core 51" in fixes and ("Linux 5.13" in fixes) == (host is OLD)
    assert "UCX" not in fixes and "unset" not in fixes


def test_a_buffer_registered_through_nccl_still_has_its_crash_traced(sandbox, job):
    steps = f"{NCCL}:ask {NCCL}:shared"
    assert job(NEW, steps, None).endswith("died")
    assert job(NEW, steps) == "unknown died"
    finding = sandbox.finding()
    assert (finding["severity"], where(finding)) == ("error", place(JOB))
    assert "whole pages" in finding["fixes"][0]


def test_fix_skips_the_abort_beside_nccls_pages(job):
    assert job(NEW, f"{EFA_1_12}:open {NCCL}:ask {NCCL}", "fix") == "will-abort ran"


@pytest.mark.parametrize(
    ("host", "steps", "env", "expected"),
    [
        (NEW, f"{VERBS}:load install {NCCL}:ask {NCCL} {UCX}", {}, "child-may-crash refused"),
        (NEW, f"{NCCL}:ask {NCCL} install", {}, "unknown ran"),
        (NEW, f"{UCX}:ask {UCX} install", {}, "child-may-crash refused"),
        (NEW, f"{UCX} install", {}, "safe ran"),
        (OLD, f"own-mark {UCX}:8 install", {}, "unknown ran"),
        (OLD, f"{VERBS}:load install own-mark {UCX}:8", {}, "unsafe refused"),
        (SLINGSHOT, f"{CXI}:shared install", CXI_SAFE, "child-may-crash refused"),
    ],
    ids=str,
)
def test_install_claims_no_more_than_it_saw(job, host, steps, env, expected):
    assert job(host, steps, None, env) == expected


@pytest.mark.parametrize(
    ("host", "steps", "env", "expected"),
    [
        (SLINGSHOT, f"{CXI}:shared", CXI_SAFE, "child-may-crash died"),
        (SLINGSHOT._replace(nodes="cxi3"), f"{CXI}:shared", CXI_SAFE, "child-may-crash died"),
        (SLINGSHOT, f"{VERBS}:load {CXI}:shared", CXI_SAFE, "child-may-crash died"),
        (SLINGSHOT, f"{CXI}:open fork {CXI}:shared", CXI_SAFE, "safe ran, child-may-crash died"),
        (
            SLINGSHOT,
            "static-cxi.so:open fork static-cxi.so:shared",
            CXI_SAFE,
            "safe ran, child-may-crash died",
        ),
        (SLINGSHOT._replace(netlink="yes"), f"{CXI}:shared", CXI_SAFE, "safe ran"),
        (SLINGSHOT, f"own-mark {CXI}:shared", HUGE, "safe ran"),
        (OLD_SLINGSHOT, CXI, {}, "unknown ran"),
        (OLD._replace(nodes="infiniband/uverbs0 cxi0"), f"{UCX} {CXI}", CXI_SAFE, "unsafe ran"),
        (OLD._replace(nodes="hfi1_1"), CXI, {}, "unknown ran"),
    ],
    ids=str,
)
def test_adapters_that_do_not_show_what_they_pin(job, host, steps, env, expected):
    assert job(host, steps, "log", env) == expected


def test_slingshot_gets_its_own_variables(sandbox, job):
    assert job(SLINGSHOT, f"{CXI}:shared", None, CXI_SAFE).endswith("died")
    job(SLINGSHOT, f"{CXI}:shared", "log", {**CXI_SAFE, **FORK_SAFE})
    finding = sandbox.finding()
    assert (finding["severity"], where(finding)) == ("error", place(JOB))
    assert finding["fixes"][0].startswith("unset CXI_FORK_SAFE and CXI_FORK_SAFE_HP")
    assert "RDMAV" not in job.result.stderr and "erbs" not in job.result.stderr

    job(OLD_SLINGSHOT, CXI, "log")
    fixes = words(sandbox.finding(), "fixes")
    assert "CXI_FORK_SAFE=1 CXI_FORK_SAFE_HP=1" in fixes and "RDMAV" not in fixes


@pytest.mark.parametrize(
    ("host", "steps", "is_blamed"),
    [
        (OLD, EFA, True),
        (OLD, INTEL_EFA, True),
        (NEW, EFA_1_13_0, True),
        (OLD, f"{NCCL}:ask {EFA}", True),
        (NEW, f"{EFA} {UCX}:ask {UCX}", False),
        (NEW, f"{NCCL}:ask {EFA}", False),
        (OFED, f"{EFA} {UCX}:ask {UCX}", False),
        (OLD, f"{EFA}:load {UCX}:ask {UCX}", False),
    ],
    ids=str,
)
def test_fi_efa_fork_safe_excuses_only_the_marks_that_it_caused(
    sandbox, job, host, steps, is_blamed
):
    assert (
        job(host, steps, "fix", EFA_SAFE) == f"child-may-crash {'ran' if is_blamed else 'refused'}"
    )
    assert ("FI_EFA_FORK_SAFE" in words(sandbox.finding(), "evidence")) == is_blamed


def test_fix_cures_intel_mpis_libfabric(sandbox, job):
    assert (job(OLD, INTEL_EFA, None), job.result.returncode) == ("", -6)
    assert job(OLD, INTEL_EFA, "fix") == "child-may-crash ran"
    (fork,) = sandbox.records("fork")
    assert {"name": "libfabric", "version": "2.2"}.items() <= next(
        library for library in fork["fabric"]["libraries"] if library["name"] == "libfabric"
    ).items()


def test_a_variable_that_is_off_is_not_blamed_and_ucxs_warning_is_explained(sandbox, job):
    job(NEW, f"{UCX}:ask {UCX}", "log", {"RDMAV_FORK_SAFE": 0})
    finding = sandbox.finding()
    assert "RDMAV_FORK_SAFE" not in words(finding, "evidence")
    assert "UCX_IB_FORK_INIT=n" in finding["fixes"][0] and "is expected" in finding["fixes"][0]


@pytest.mark.parametrize(
    ("host", "steps", "env"),
    [
        (OFED, UCX, {}),
        (OFED, UCX, FORK_SAFE),
        (NEW, f"{NCCL}:ask {NCCL}", {}),
        (NEW, f"{NCCL}:ask {UCX}", FORK_SAFE),
        (SLINGSHOT, CXI, CXI_SAFE),
        (OLD_SLINGSHOT, CXI, {}),
    ],
    ids=str,
)
def test_the_message_the_report_and_explain_give_the_same_fixes(sandbox, job, host, steps, env):
    job(host, steps, "log", env)
    finding = sandbox.finding()
    assert finding["fixes"][0] in job.result.stderr
    log = sandbox.write("job.log", job.result.stderr)
    explained = json.loads(sandbox.run(FORKGUARD, "explain", "--format", "json", log).stdout)
    (found,) = explained["findings"]
    assert (found["problem"], found["fixes"]) == (finding["problem"], finding["fixes"])


@pytest.fixture
def doctor(sandbox, on, libraries):
    """Leaves out the fake verbs library, which doctor's probes cannot use, and stubs MPI."""
    directory = sandbox.directory / "lib"
    directory.mkdir()
    (directory / CXI).symlink_to(libraries / CXI)
    source = sandbox.write("mpi.c", "int MPI_Init_thread(void) { return 0; }")
    sandbox.run("cc", "-shared", "-fPIC", source, "-o", directory / "libmpi.so.40")

    def run(host, env):
        command = FORKGUARD, "doctor", "--format", "json", "--save", "site.json"
        document = json.loads(on(host, *command, env=env, library_path=directory).stdout)
        validate(document, "doctor")
        return document

    return run


@pytest.mark.parametrize(
    ("host", "env", "verdict", "exports"),
    [
        (SLINGSHOT, {}, "safe", []),
        (SLINGSHOT, CXI_SAFE, "child-may-crash", ["unset CXI_FORK_SAFE"]),
        (SLINGSHOT._replace(netlink="yes"), CXI_SAFE, "safe", []),
        (
            SLINGSHOT._replace(netlink="yes"),
            {**CXI_SAFE, "SIM_OLD_HEADERS": 1},
            "child-may-crash",
            ["unset CXI_FORK_SAFE"],
        ),
        (
            OLD_SLINGSHOT._replace(nodes="cxi2"),
            FORK_SAFE,
            "unknown",
            ["export CXI_FORK_SAFE=1", "export CXI_FORK_SAFE_HP=1"],
        ),
    ],
    ids=str,
)
def test_doctor_and_its_profile_agree_with_the_job_on_slingshot(
    sandbox, job, doctor, host, env, verdict, exports
):
    assert job(host, CXI, "log", env).split()[0] == verdict
    real = [finding["fixes"] for finding in sandbox.report()["findings"]]

    document = doctor(host, env)
    assert (document["verdict"], document["exports"]) == (verdict, exports)
    assert [finding["fixes"] for finding in document["findings"]] == real
    (examined,) = document["hosts"]
    assert examined["devices"] == [{"name": host.nodes, "driver": "cxi", "usable": True}]
    assert [remark["name"] for remark in document["variables"]] == list(env)[:1]

    rehearsal = sandbox.script("import forkguard; forkguard.mark_hazard(); reap(os.fork())")
    sandbox.run(*sandbox.guarded_with("--assume", "site.json"), PYTHON, rehearsal, env=env)
    assert [fork["verdict"] for fork in sandbox.report()["forks"]] == [verdict]
    assert "RDMAV" not in str([finding["fixes"] for finding in sandbox.report()["findings"]])


@pytest.mark.parametrize(
    ("host", "env", "verdict"),
    [(OLD, {}, "unknown"), (NEW, {}, "safe"), (NEW, FORK_SAFE, "unknown")],
    ids=str,
)
def test_doctor_does_not_call_safe_what_it_could_not_try(doctor, host, env, verdict):
    assert doctor(host, env)["verdict"] == verdict


def test_doctor_notes_that_nccl_turns_fork_support_on(sandbox, doctor, libraries):
    assert "NCCL" not in str(doctor(NEW, {})["hosts"][0]["notes"])
    (sandbox.directory / "lib" / NCCL).symlink_to(libraries / NCCL)
    assert "NCCL turns verbs fork support on" in str(doctor(NEW, {})["hosts"][0]["notes"])


def test_doctor_does_not_trust_mlnx_ofed_either(sandbox, doctor):
    document = doctor(OFED, {})
    assert (document["verdict"], document["hosts"][0]["kernel"]["copy_on_fork"]) == (
        "unknown",
        None,
    )
    assert "MLNX_OFED" in words(document["findings"][0], "evidence")
    profile = json.loads((sandbox.directory / "site.json").read_text())
    assert (profile["copy_on_fork"], profile["copy_on_fork_unknown"]) == (False, True)
