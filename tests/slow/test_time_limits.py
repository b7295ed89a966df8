"""Slurm's shortest time limit is a minute, and it is checked about twice a minute."""

import json

from support import FORKGUARD, PYTHON, place, slurm, where

JOB = """
    import os, sys, time
    for step in range(900):
        print(time.strftime("%Y-%m-%d %H:%M:%S"), "step", step)
        time.sleep(0.5)
        if step == 3 and sys.argv[1] == "raises":
            if os.environ["SLURM_PROCID"] == "1":
                raise KeyError  # blame
            time.sleep(600)
"""


def test_a_time_limit_and_an_exception_before_one(sandbox):
    job = sandbox.write("job.py", JOB)
    step = f"srun -l --overlap --time=1 -n 2 {PYTHON} {job}"
    script = f"{step} trains > trains.log 2>&1 & {step} raises > raises.log 2>&1; wait"
    batch = "salloc -n 2 bash -c " + repr(script)
    sandbox.run(*slurm(), "bash", "-c", batch, timeout=300)

    def ending(log):
        result = sandbox.run(FORKGUARD, "explain", "--format=json", log)
        assert result.returncode == 0
        return json.loads(result.stdout)["ended_by"]

    trains, raises = ending("trains.log"), ending("raises.log")
    assert (trains["kind"], trains["ranks"]) == ("time-limit", [])
    assert "still printing" in trains["evidence"][0]
    assert (raises["kind"], raises["ranks"], where(raises)) == ("rank-exception", [1], place(job))
    assert any("hung until its time limit" in line for line in raises["evidence"])
