"""An MPI job whose rank 1 is one batch short, so that it hangs. docs/guide.md walks through it."""

import queue

from mpi4py import MPI

batches: "queue.Queue[int]" = queue.Queue()
for number in range(2 if MPI.COMM_WORLD.rank == 1 else 3):
    batches.put(number)

for _ in range(3):
    batch = batches.get()
    MPI.COMM_WORLD.allreduce(batch)
