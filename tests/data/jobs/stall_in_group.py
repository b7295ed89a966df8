"""stall_in_group.py FRAMEWORK WAY: rank 0 waits for rank 1 in a group. Rank 2 is elsewhere."""

import sys
import time

import stall_limit


def pair_of(world):
    return world.Split(world.rank // 2)


def among_many(world):
    """A dump has room only for the newest groups, and the pair is not among them."""
    made = [pair_of(world) if index == 200 else world.Dup() for index in range(800)]
    return made[200].Barrier


def made_from_a_group(world):
    return world.rank < 2 and world.Create_group(world.group.Incl([1, 0])).Barrier


def duplicated_without_blocking(world):
    duplicate, request = pair_of(world).Idup()
    request.Wait()
    return duplicate.Barrier


def graph(world):
    return pair_of(world).Create_dist_graph_adjacent([], []).Barrier


def intercommunicator(world):
    """An intercommunicator: rank 0 on one side, and ranks 2 and 1, in that order, on the other."""
    side = world.Split(min(world.rank, 1), -world.rank)
    both = side.Create_intercomm(0, world, 0 if world.rank else 2)
    return lambda: both.recv(source=1)


def merged(world):
    alone = world.Split(world.rank)
    return world.rank < 2 and alone.Create_intercomm(0, world, 1 - world.rank).Merge().Barrier


def made_before_install(world):
    import forkguard

    pair = pair_of(world)
    forkguard.install(out="records", stall_after=3600)
    pair.Barrier()
    world.Barrier()
    forkguard.install(out="records", stall_after=1, kill_on_stall=True)
    return pair.Barrier


def never_made(world):
    return lambda: world.Create_group(world.group.Incl([0, 1]))


def mpi(way):
    from mpi4py import MPI

    wait = way(MPI.COMM_WORLD)
    MPI.COMM_WORLD.Barrier()
    return MPI.COMM_WORLD.rank, wait


def scattered(hvd, tensor):
    pair = hvd.add_process_set([0, 1])
    return lambda: hvd.reducescatter(tensor, process_set=pair, postscale_factor=2)


def with_a_reused_id(hvd, tensor):
    first = hvd.add_process_set([0, 2])
    if first.included():
        hvd.allreduce(tensor, process_set=first)
    hvd.remove_process_set(first)
    pair = hvd.add_process_set([0, 1])
    return lambda: hvd.grouped_reducescatter([tensor], process_set=pair)


def horovod(way):
    import horovod.torch as hvd
    import torch

    hvd.init(process_sets="dynamic")
    return hvd.rank(), way(hvd, torch.ones(2))


def split(torch, dist):
    """split_group asks for an accelerator, but gloo can split off one group."""
    from unittest import mock

    dist.group.WORLD.bound_device_id = torch.device("cpu", 0)
    options = dist.group.WORLD._get_backend(torch.device("cpu")).options
    cpu = {"is_available": lambda: True, "current_accelerator": lambda **_: torch.device("cpu")}
    with mock.patch.multiple(torch.accelerator, **cpu):
        pair = dist.split_group(split_ranks=[[0, 1]], pg_options=options)
    return lambda: dist.all_reduce(torch.ones(1), group=pair)


def unhooked(torch, dist):
    pair = dist.distributed_c10d._new_group_with_tag.__wrapped__([0, 1])
    if dist.get_rank() < 2:
        dist.all_reduce(torch.ones(1), group=pair)
    return lambda: dist.all_reduce(torch.ones(1), group=pair)


def unlisted(torch, dist):
    pair = dist.group.WORLD.split_group([0, 1])
    return lambda: pair.allreduce([torch.ones(1)]).wait()


def being_made(_torch, dist):
    if dist.get_rank() == 2:
        dist.new_group([0, 1])
    return lambda: dist.new_group([0, 1])


def torch_distributed(way):
    import torch
    import torch.distributed as dist

    # With plain "gloo", torch 2.13 splits a group for the CPU and again for CUDA, under the same
    # keys in the store. A rank can then read the first address in place of the second, and hang.
    dist.init_process_group("cpu:gloo")
    wait = way(torch, dist)
    dist.barrier()
    return dist.get_rank(), wait


rank, wait = globals()[sys.argv[1]](globals()[sys.argv[2]])
stall_limit.apply()
if rank == 0:
    wait()
time.sleep(1000)
