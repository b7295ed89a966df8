"""The launchers that take too long for tests/launch/test_frameworks.py."""

import pytest
from support import FORKGUARD, ml_stack, place, slurm, where
from support.framework_jobs import ASSUMING, JOB, assert_rank_1_forked, run_alone


def test_rays_tasks_and_actors_under_run(sandbox):
    result = run_alone(sandbox, *ASSUMING, "python", JOB, "ray_tasks")
    assert result.returncode == 0
    assert "2 forks in ray::Sampler.draw; ray::load" in result.stderr
    assert (where(sandbox.finding()), sandbox.finding()["ranks"]) == (place(JOB), [])


def test_ray_train(sandbox):
    assert run_alone(sandbox, *ASSUMING, "python", JOB, "ray_train").returncode == 0
    assert_rank_1_forked(sandbox)


def test_ray_kills_the_other_workers_and_none_of_them_is_blamed(sandbox):
    result = run_alone(sandbox, *sandbox.guarded(), "python", JOB, "ray_train", "bad")
    assert "ValueError: bad" in result.stderr
    assert sandbox.report()["ended_by"]["ranks"] in ([], [1])


def test_submitit_on_slurm(sandbox):
    python = " ".join(map(str, [*ASSUMING, "python"]))
    result = sandbox.run(*ml_stack(), *slurm(), "python", JOB, "submitit", "slurm", python)
    assert_rank_1_forked(sandbox)
    assert (
        sandbox.run(FORKGUARD, "report", "records", "--job", result.stdout.split()[-1]).returncode
        == 1
    )


def test_accelerate_launch(sandbox):
    launch = ["accelerate", "launch", "--multi_gpu", "--num_processes", 2]
    assert run_alone(sandbox, *ASSUMING, *launch, JOB, "accelerate").returncode == 0
    assert_rank_1_forked(sandbox)


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_lightning(sandbox, strategy):
    assert run_alone(sandbox, *ASSUMING, "python", JOB, "lightning", strategy).returncode == 0
    assert_rank_1_forked(sandbox)


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightning_names_the_rank_that_raised(sandbox, strategy):
    run_alone(sandbox, *sandbox.guarded(), "python", JOB, "lightning", strategy, "bad")
    ending = sandbox.report()["ended_by"]
    assert (ending["kind"], ending["ranks"]) == ("rank-exception", [1])


def test_a_job_is_not_reported_for_the_stall_of_another_in_its_run(sandbox):
    jobs = f"for n in 0 1; do FORKGUARD_JOB=j$n python {JOB} trial $n & done; wait"
    run_alone(sandbox, *sandbox.guarded_with("--stall-after", 3), "sh", "-c", jobs)
    healthy, late = (sandbox.report("records", "--job", name)["findings"] for name in ("j0", "j1"))
    assert (healthy, [found["ranks"] for found in late]) == ([], [[1]])
