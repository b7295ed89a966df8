"""Jobs that start their workers themselves. tests/slow/test_more_frameworks.py has the rest."""

import json
import signal

import pytest
from support import FORKGUARD, PYTHON, ml_stack, place, where
from support.framework_jobs import ASSUMING, JOB, assert_rank_1_forked, run_alone
from support.stall_jobs import ENVIRONMENT

NODE_TASK = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_PROCID": 0, "SLURM_NTASKS": 1}


@pytest.mark.ml
@pytest.mark.namespaces
def test_ray_on_a_cluster_that_is_up(sandbox):
    """Slurm has started the raylet, so its workers inherit rank 0."""
    script = f"""
        ray get-auth-token --generate >/dev/null
        env {" ".join(f"{name}={value}" for name, value in NODE_TASK.items())} \\
            ray start --head --node-ip-address 127.0.0.1 --include-dashboard false --num-cpus 2 \\
            --object-store-memory 100000000 >&2
        GUARD=$(forkguard env --format ray --out records --assume efa) \\
            python {JOB} ray_tasks 127.0.0.1:6379
    """
    assert run_alone(sandbox, "sh", "-ec", script).returncode == 0
    report = sandbox.report()
    (finding,) = report["findings"]
    assert (where(finding), finding["ranks"], report["ended_by"]) == (place(JOB), [], None)
    assert finding["workers"] == ["ray::Sampler.draw", "ray::load"]
    assert len({record["run"] for record in sandbox.records("process")}) == 1
    assert (
        "2 forks in ray::Sampler.draw; ray::load"
        in sandbox.run(FORKGUARD, "report", "records").stdout
    )


@pytest.mark.ml
@pytest.mark.namespaces
def test_submitit_on_this_host(sandbox):
    assert run_alone(sandbox, *ASSUMING, "python", JOB, "submitit", "local").returncode == 0
    assert_rank_1_forked(sandbox)


@pytest.mark.ml
@pytest.mark.parametrize("words", [["forkguard", "uv"], ["uv", "forkguard"]], ids="-".join)
def test_uv_run(sandbox, words):
    parts = {"forkguard": ASSUMING, "uv": ["uv", "run", "--offline", "--no-project"]}
    job = sandbox.write("job.py", f"import runpy; runpy.run_path({str(JOB)!r})['fork']()")
    assert (
        sandbox.run(*ml_stack(), *parts[words[0]], *parts[words[1]], "python", job).returncode == 0
    )
    report = sandbox.report()
    assert ([where(found) for found in report["findings"]], report["blind"]) == ([place(JOB)], None)


@pytest.mark.torch
def test_workers_of_two_tasks_have_the_ranks_that_torch_gives_them(sandbox):
    tasks = " ".join(f'SLURM_PROCID={task} "$@" &' for task in (0, 1)) + " wait"
    variables = {**ENVIRONMENT, **NODE_TASK, "SLURM_NTASKS": 2}
    job = [*ASSUMING, PYTHON, JOB, "spawn"]
    sandbox.run("sh", "-c", tasks, "sh", *job, env=variables)
    assert_rank_1_forked(sandbox, size=4)


@pytest.mark.torch
def test_a_worker_has_the_rank_of_its_latest_world(sandbox):
    sandbox.run(*ASSUMING, PYTHON, JOB, "regroup", env=ENVIRONMENT)
    assert_rank_1_forked(sandbox)


@pytest.mark.torch
def test_two_trials_in_one_run_are_not_taken_for_one_job(sandbox):
    guard = sandbox.guarded_with("--stall-after", 3)
    result = sandbox.run(*guard, PYTHON, JOB, "sweep", env=ENVIRONMENT)
    assert (result.returncode, "forkguard: error" in result.stderr) == (0, False)
    stalls = [found for found in sandbox.report()["findings"] if found["problem"] == "stall"]
    assert [(found["ranks"], where(found)) for found in stalls] == [([1], place(JOB, "# late"))]


@pytest.mark.torch
def test_a_spawned_worker_that_crashes_is_blamed_by_its_rank(sandbox):
    sandbox.guard(PYTHON, JOB, "spawn", int(signal.SIGSEGV), env=ENVIRONMENT)
    ending = sandbox.report()["ended_by"]
    assert (ending["kind"], ending["ranks"]) == ("rank-segfault", [1])


@pytest.mark.torch
def test_a_group_of_one_or_a_fake_one_gives_no_rank(sandbox):
    job = """
        import torch.distributed as dist
        from torch.testing._internal.distributed.fake_pg import FakeStore
        dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=512)
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    """
    assert sandbox.guard(PYTHON, sandbox.write("job.py", job), env=ENVIRONMENT).returncode == 0
    assert sandbox.report()["coverage"]["ranks_seen"] == []


def test_rays_workers_that_each_start_run_make_one_run_for_each_job(sandbox):
    for job in "01", "01", "02":
        worker = f'RAY_RAYLET_PID=$$ RAY_JOB_ID={job} "$@"; exit'
        sandbox.run("sh", "-c", worker, "sh", *sandbox.guarded(), "true", env=NODE_TASK)
    first, second, third = sandbox.records("process")
    assert first["run"] == second["run"] != third["run"]
    assert first["rank"] is None


def test_rays_format_keeps_the_workers_own_preload_and_refuses_what_ray_would_expand(sandbox):
    result = sandbox.run(FORKGUARD, "env", "--format", "ray", env={"LD_PRELOAD": "libm.so.6"})
    own, shim = json.loads(result.stdout)["env_vars"]["LD_PRELOAD"].split(":")
    assert (own, shim.rpartition("/")[2]) == ("${LD_PRELOAD}", "libforkguard.so")
    result = sandbox.run(FORKGUARD, "env", "--format", "ray", "--out", "a$$b")
    assert (result.returncode, "holds a dollar sign" in result.stderr) == (2, True)
