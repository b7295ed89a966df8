"""frameworks.py JOB [WORD]: a job of two workers. The second forks, under --assume."""

import os
import sys
import tempfile


def fork():
    import forkguard

    forkguard.mark_hazard()
    os.waitpid(os.fork() or os._exit(0), 0)  # blame


def step():
    import torch

    if torch.distributed.get_rank() == 1:
        fork()
    torch.distributed.barrier()


def start_ray(**options):
    import ray

    if not options:
        options = {"address": "local", "num_cpus": 3, "object_store_memory": 100_000_000}
    ray.init(**options, include_dashboard=False, _node_ip_address="127.0.0.1")
    return ray


def ray_tasks(address=None):
    import json

    options = address and {"address": address, "runtime_env": json.loads(os.environ["GUARD"])}
    ray = start_ray(**options or {})

    @ray.remote
    def load():
        fork()

    @ray.remote
    class Sampler:
        def draw(self):
            fork()

    ray.get(load.remote())
    ray.get(Sampler.remote().draw.remote())


def ray_train(fault=None):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    def train():
        import torch

        if fault and torch.distributed.get_rank() == 1:
            raise ValueError(fault)
        step()

    start_ray()
    storage = RunConfig(storage_path=tempfile.mkdtemp(dir=os.getcwd()))
    TorchTrainer(train, scaling_config=ScalingConfig(num_workers=2), run_config=storage).fit()


def submitit(cluster, python=None):
    import submitit

    def work():
        if cluster == "local":
            import mpi4py.MPI  # noqa: F401  Each task is rank 0 of a world of its own.
        if submitit.JobEnvironment().global_rank == 1:
            fork()

    executor = submitit.AutoExecutor("submitit", cluster, **{f"{cluster}_python": python})
    executor.update_parameters(timeout_min=2, tasks_per_node=2)
    job = executor.submit(work)
    job.results()
    print(job.job_id)


def accelerate():
    import accelerate

    accelerate.Accelerator(cpu=True)
    step()


def in_fabric(fabric, fault):
    if fault and fabric.global_rank == 1:
        raise ValueError(fault)  # fault
    step()


def lightning(strategy, fault=None):
    from lightning.fabric import Fabric

    Fabric(accelerator="cpu", devices=2, strategy=strategy).launch(in_fabric, fault)


def spawned(local_rank, fault):
    import torch

    rank = 2 * int(os.environ.get("SLURM_PROCID", 0)) + local_rank
    size = 2 * int(os.environ.get("SLURM_NTASKS", 1))
    store = f"file://{os.getcwd()}/store"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=size)
    if fault and rank == size - 1:
        os.kill(os.getpid(), int(fault))
    step()
    torch.distributed.destroy_process_group()


def spawn(fault=None):
    import torch

    torch.multiprocessing.spawn(spawned, (fault,), nprocs=2)


def in_trial(rank, trial):
    import time

    import torch

    store = f"file://{os.getcwd()}/store{trial}"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    for number in range(3 if trial else 20):
        torch.distributed.barrier() if trial else torch.distributed.all_reduce(torch.ones(1))
        time.sleep(7 if (trial, rank, number) == (1, 1, 0) else 0.4)  # late
    torch.distributed.destroy_process_group()


def sweep():
    """Two worlds at once. Only rank 1 of the second is late."""
    trial(bool(child := os.fork()))
    if child:
        os.waitpid(child, 0)


def trial(number):
    import torch

    torch.multiprocessing.start_processes(in_trial, (int(number),), nprocs=2, start_method="fork")


def in_two_worlds(local_rank):
    import torch

    for number, rank in enumerate([1 - local_rank, local_rank]):
        store = f"file://{os.getcwd()}/store{number}"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        step() if number else torch.distributed.barrier()
        torch.distributed.destroy_process_group()


def regroup():
    import torch

    torch.multiprocessing.start_processes(in_two_worlds, nprocs=2, start_method="fork")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
