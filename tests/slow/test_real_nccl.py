"""NCCL's real InfiniBand transport, on a Soft-RoCE device in a virtual machine."""

import re
import shlex
import subprocess

from support import FORKGUARD, JOBS, PYTHON, REPOSITORY
from support.stacks import CACHE, cached

RELEASE = "2.18.3"  # nccl_network_job.py knows this release's interface for networks.


def libnccl():
    directory = CACHE / f"nccl-{RELEASE}"
    if not directory.exists():
        pip = [PYTHON, "-m", "pip", "install", "--no-deps", "--target", directory]
        subprocess.run([*pip, f"nvidia-nccl-cu12=={RELEASE}"], check=True)
    return directory / "nvidia/nccl/lib/libnccl.so.2"


def test_only_nccls_own_pages_are_let_through(sandbox):
    cached("rdma-vm-6.1")
    library = libnccl()
    offset = re.search(r"(\w+) d ncclNetIb\n", subprocess.getoutput(f"nm {library}"))[1]
    job = shlex.join(map(str, [PYTHON, JOBS / "nccl_network_job.py", library, offset]))
    script = f"""
        export NCCL_SOCKET_IFNAME=lo NCCL_IB_GID_INDEX=1 PYTHONUNBUFFERED=1
        for extra in nothing nccl verbs; do
            {job} $extra >$extra.bare
            {FORKGUARD} run --mode raise --out $extra {job} $extra >$extra.guarded
        done
    """
    vm = [REPOSITORY / "scripts/rdma-vm", "--timeout", 500, "--"]
    sandbox.run(*vm, "bash", sandbox.write("cases.sh", script), timeout=560)

    def outcome(extra):
        runs = (sandbox.directory / f"{extra}.{way}" for way in ("bare", "guarded"))
        report = sandbox.report(extra)
        (fork,), (finding,) = report["forks"], report["findings"]
        assert "rdma-core 51" in " ".join(finding["fixes"])
        return *(run.read_text().strip() for run in runs), fork["verdict"], finding["severity"]

    assert outcome("nothing") == ("worker: 0", "worker: 0", "unknown", "warning")
    assert outcome("nccl") == ("worker: -11", "worker: -11", "unknown", "error")
    assert outcome("verbs") == ("worker: -11", "", "child-may-crash", "error")
