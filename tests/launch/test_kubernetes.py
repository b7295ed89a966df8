"""examples/pytorchjob.yaml, with namespaces for pods. No cluster is run."""

import json
import shlex

import pytest
from support import FORKGUARD, REPOSITORY, line_of
from support.stall_jobs import ENVIRONMENT

pytestmark = [pytest.mark.namespaces, pytest.mark.torch, pytest.mark.readers]

EXPLAIN = "cat train-*.log | forkguard explain -"
# A rank logs several records, so its first data line does not show that its dump is there.
UNTIL_DUMPED = f"until {EXPLAIN} | grep -q 'Event().wait'; do sleep 1; done"
TRAIN = """
    import threading, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(1))
    if dist.get_rank() == 1:
        threading.Event().wait()  # blame
    dist.all_reduce(torch.ones(1))
"""


def pod_script(name, rank, template, shares_records):
    """The job is pid 1, with the variables that the training operator sets."""
    (init,), (container,) = (template["spec"][key] for key in ("initContainers", "containers"))
    variables = {
        **{entry["name"]: entry.get("value", "train") for entry in container["env"]},
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 23456,
        "WORLD_SIZE": 2,
        "RANK": rank,
        "PET_NNODES": 2,
        "PET_NODE_RANK": rank,
        "FORKGUARD_STALL_AFTER": 5,
    }
    assignments = [f"{name}={value}" for name, value in variables.items()]
    inside = f"""
        hostname {name}; mount -t tmpfs none /opt; mount -t tmpfs none /mnt; mkdir /mnt/records
        {"mount --bind records /mnt/records" * shares_records}
        {shlex.join(init["command"])}; mount -o remount,ro /opt
        touch {name}.ready
        until [ $(ls *.ready | wc -l) = 2 ]; do sleep 0.1; done
        exec {shlex.join(["env", *assignments, *container["command"]])}
    """
    pod = f"unshare --uts --pid --fork --mount-proc --kill-child sh -ec {shlex.quote(inside)}"
    return f"{pod} 2>&1 | sed -u 's#^#[pod/{name}/pytorch] #' >{name}.log &"


@pytest.mark.parametrize("shares_records", [False, True])
def test_a_hung_pytorchjob(sandbox, shares_records):
    import yaml

    job = sandbox.write("train.py", TRAIN)
    sandbox.out.mkdir()
    manifest = yaml.safe_load((REPOSITORY / "examples/pytorchjob.yaml").read_text())
    specs = manifest["spec"]["pytorchReplicaSpecs"]
    pods = [
        pod_script(f"train-{role.lower()}-0", rank, specs[role]["template"], shares_records)
        for rank, role in enumerate(specs)
    ]
    # Without a shared volume the kill takes ten limits, so the job is deleted before that.
    cluster = "\n".join(
        [
            "ip link set lo up",
            *pods,
            "wait" if shares_records else UNTIL_DUMPED,
        ]
    )
    sandbox.run(
        "unshare", "--net", "--pid", "--fork", "--mount-proc", "sh", "-c", cluster, env=ENVIRONMENT
    )
    explained = sandbox.run("sh", "-c", f"{EXPLAIN} --format json")
    findings = [json.loads(explained.stdout)["findings"]]
    if shares_records:
        findings.append(sandbox.report("records", "--job", "train")["findings"])
        assert (
            len(
                json.loads(sandbox.run(FORKGUARD, "runs", "records", "--format", "json").stdout)[
                    "runs"
                ]
            )
            == 1
        )
    for found in findings:
        (stall,) = [
            one for one in found if one["problem"] == "stall" and one["severity"] == "error"
        ]
        assert (stall["ranks"], stall["where"]["line"]) == ([1], line_of(job))
