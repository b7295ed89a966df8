"""One data-parallel epoch. Give the DataLoader workers, and the pipeline turns red."""

import torch
from mpi4py import MPI
from torch.utils.data import DataLoader, TensorDataset

world = MPI.COMM_WORLD
samples = TensorDataset(torch.arange(world.rank, 64, world.size))

total = 0
for (batch,) in DataLoader(samples, batch_size=8, num_workers=0):
    total += world.allreduce(int(batch.sum()))
if world.rank == 0:
    print(f"total {total}")
