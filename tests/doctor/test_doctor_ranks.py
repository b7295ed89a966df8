"""doctor under a launcher. A UTS namespace gives a rank a host name of its own."""

import json
import os
import signal

import pytest
from support import FORKGUARD, HEALTHY_MPI, PYTHON, validate, wait_until
from test_doctor import scripted_libfabric

DOCTOR = [FORKGUARD, "doctor", "--format", "json"]


def on_hosts(setup=":"):
    """Put after a launcher, this gives each pair of ranks its own host name."""
    script = f'node=node$((OMPI_COMM_WORLD_RANK / 2)); hostname $node; {setup}; exec "$@"'
    return ["unshare", "-u", "sh", "-ec", script, "sh"]


def documents(text):
    found = [json.loads("{\n" + part) for part in f"\n{text}".split("\n{\n")[1:]]
    for document in found:
        validate(document, "doctor")
    return found


def slurm_task(rank, size=2):
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": size}
    return {**HEALTHY_MPI, **step, "SLURM_PROCID": rank}


@pytest.mark.namespaces
def test_equal_hosts_are_merged_and_the_different_one_is_shown(sandbox, efa):
    ranks = on_hosts("[ $node = node1 ] || export OMPI_MCA_btl=^ofi,openib,uct")
    result = sandbox.run(*efa, "mpirun", "-n", "6", *ranks, FORKGUARD, "doctor")
    assert result.returncode == 1
    usual, odd = result.stdout.split("\n\n")[:2]
    assert usual.startswith("2 hosts alike: node0, node2, ranks 0, 1, 4, 5\n")
    assert odd.startswith("Differs: node1, ranks 2, 3\n")
    assert "will-abort" in odd and "kernel" not in odd
    assert result.stdout.count("Verdict:") == 1
    assert "will abort the job on node1, ranks 2, 3." in result.stdout


@pytest.mark.namespaces
def test_findings_blame_the_ranks_that_differ(sandbox, efa):
    ranks = on_hosts("[ $node = node1 ] || export RDMAV_FORK_SAFE=1")
    (document,) = documents(sandbox.run(*efa, "mpirun", "-n", "3", *ranks, *DOCTOR).stdout)
    (finding,) = document["findings"]
    assert (finding["ranks"], finding["hosts"]) == ([2], ["node1"])
    assert [group["verdict"] for group in document["hosts"]] == ["safe", "will-abort"]


@pytest.mark.mpi
def test_a_host_is_checked_once_and_nothing_is_left(sandbox):
    count = 'fclose((fputs("x", file = fopen("starts", "a")), file))'
    env = {**HEALTHY_MPI, **scripted_libfabric(sandbox, count), "OMPI_MCA_btl": "self"}
    sandbox.run(FORKGUARD, "run", PYTHON, "-c", "pass")
    state = sorted((sandbox.directory / "state").rglob("*"))

    twice = ["sh", "-c", '"$@" && "$@"', "sh"]
    result = sandbox.run("mpirun", "-n", "4", *twice, *DOCTOR, env=env)
    assert result.returncode == 0
    assert [each["hosts"][0]["ranks"] for each in documents(result.stdout)] == [[0, 1, 2, 3]] * 2
    assert (sandbox.directory / "starts").read_text() == "xx"
    assert sorted((sandbox.directory / "state").rglob("*")) == state


@pytest.mark.namespaces
def test_hosts_that_share_no_directory_each_print_their_own(sandbox, efa):
    # mpirun would mix the two outputs, and end the slower host when the other exits 1.
    ranks = on_hosts("export XDG_STATE_HOME=$PWD/$node; exec >>$node.json")
    result = sandbox.run(*efa, "mpirun", "-n", "4", *ranks, *DOCTOR, "--fail-on", "never")
    found = documents("".join(path.read_text() for path in sandbox.directory.glob("node*.json")))
    parts = [(each["hosts"][0]["ranks"], each["missing_ranks"]) for each in found]
    assert sorted(parts) == [([0, 1], [2, 3]), ([2, 3], [0, 1])]
    assert (result.returncode, [each["verdict"] for each in found]) == (0, ["will-abort"] * 2)
    assert not list(sandbox.directory.glob("node*/forkguard/*"))


def test_an_unwritable_state_directory_is_named(sandbox):
    env = {**slurm_task(1), "XDG_STATE_HOME": sandbox.write("a file", "")}
    (document,) = documents(sandbox.run(*DOCTOR, env=env).stdout)
    assert (document["verdict"], document["missing_ranks"]) == ("safe", [0])
    assert "Not a directory" in document["notes"][0]


def test_the_results_of_a_killed_run_are_discarded(sandbox, efa):
    def files(pattern):
        return list(sandbox.directory.glob(f"state/forkguard/doctor/*/{pattern}"))

    killed = sandbox.start(*DOCTOR, env=slurm_task(0))
    wait_until(lambda: files("result.*"))
    killed.kill()
    killed.wait()
    (stale,) = files("rank.0.*")

    first = sandbox.start(*efa, *DOCTOR, env=slurm_task(0))
    wait_until(lambda: files("rank.0.*") not in ([], [stale]))
    os.killpg(first.pid, signal.SIGSTOP)  # On a busy machine it might not wait for rank 1.
    second = sandbox.start(*efa, *DOCTOR, env=slurm_task(1))
    wait_until(lambda: files("rank.1.*"))
    os.killpg(first.pid, signal.SIGCONT)
    (document,) = documents("".join(rank.communicate(timeout=120)[0] for rank in (first, second)))
    assert (document["verdict"], document["hosts"][0]["ranks"]) == ("will-abort", [0, 1])
    assert not (sandbox.directory / "state/forkguard/doctor").exists()
