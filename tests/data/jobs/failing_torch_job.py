"""Three ranks on gloo, of which rank 1 fails in the way that the argument names."""

import datetime
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

how = sys.argv[1]
dist.init_process_group("gloo")
rank, patience = dist.get_rank(), datetime.timedelta(seconds=3)
print(f"rank {rank}/{dist.get_world_size()} is ready", flush=True)
dist.barrier()


def fails(*ways):
    return rank == 1 and how in ways


if fails("skips-group"):
    time.sleep(60)
group = dist.new_group(timeout=patience)


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        if how == "worker-killed":
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.zeros(4 << 20)


def step():
    if fails("worker-killed", "no-shm"):
        list(torch.utils.data.DataLoader(Data(), num_workers=1))
    if fails("raises", "raises-and-lingers", "catches-and-exits"):
        print({}["password=swordfish"])  # blame
    if fails("killed"):
        os.kill(os.getpid(), signal.SIGKILL)
    if fails("segfaults"):
        os.kill(os.getpid(), signal.SIGSEGV)
    if fails("exits"):
        sys.exit(1)
    if fails("finishes"):
        os._exit(0)
    if fails("sleeps", "misses-barrier"):
        time.sleep(60)
    if how == "misses-barrier":
        dist.monitored_barrier(timeout=patience, wait_all_ranks=True)
    dist.all_reduce(torch.zeros(5 if fails("mismatches") else 8), group=group)


try:
    step()
except Exception:
    if how == "catches-and-exits":
        sys.excepthook(*sys.exc_info())
        sys.exit(1)
    if fails("raises-and-lingers"):
        import atexit

        atexit.register(time.sleep, 60)
    raise
