"""Ways for a torch job to go wrong, with rank 1 as the odd one. Usage: torch_hangs.py BACKEND WAY

The comment "WAY differs" marks the line to name. The models have no matrix product, which the
stand-ins for CUDA cannot compute.
"""

import datetime
import os
import sys
import threading
import time

import stall_limit
import torch
import torch.distributed as dist

backend, way = sys.argv[1:]
rank = int(os.environ["RANK"])
is_odd = rank == 1
device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
if backend == "nccl":
    torch.cuda.set_device(device)
options = {"device_id": device} if backend == "nccl" else {}
if way == "restart":  # torchrun's store still holds the addresses of the first attempt.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    options.update(store=store, rank=rank, world_size=int(os.environ["WORLD_SIZE"]))
dist.init_process_group(backend, **options)
values = torch.ones(64).to(device)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(64))
        self.shift = torch.nn.Parameter(torch.ones(64))

    def forward(self, batch, shifts=True):
        return batch * self.scale + (self.shift if shifts else 0)


def start():
    dist.all_reduce(values)
    values[0].item()
    stall_limit.apply()


def block():
    if is_odd:
        threading.Event().wait()  # blame


def ddp_model():
    model = torch.nn.parallel.DistributedDataParallel(Model().to(device))
    for _ in range(2):  # DDP rebuilds its buckets in the second step.
        model(values).sum().backward()
    start()
    return model


def missing():
    start()
    block()
    dist.all_reduce(values)


def far_ahead():
    start()
    block()
    for _ in range(3000):
        dist.all_reduce(values)


def in_ddp():
    model = ddp_model()
    block()
    model(values).sum().backward()


def in_fsdp():
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(Model().to(device))
    model(values).sum().backward()
    start()
    block()
    model(values).sum().backward()


def in_subgroup():
    group = dist.new_group([0, 1])
    if rank < 2:
        dist.all_reduce(values, group=group)
    start()
    block()
    dist.all_reduce(values, group=group) if rank < 2 else threading.Event().wait()


def in_future():
    start()
    block()
    dist.all_reduce(values, async_op=True).get_future().wait()


def in_store():
    store = dist.distributed_c10d._get_default_store()
    start()
    block()
    store.wait(["ready"], datetime.timedelta(hours=1))


def in_thread():
    def train():
        start()
        block()
        dist.all_reduce(values)

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()


def in_compiled_code():
    @torch.compile(backend="eager", fullgraph=True)
    def step(tensor):
        dist.all_reduce(tensor)
        return tensor + 1

    step(values)
    start()
    block()
    step(values)


def operation():
    start()
    dist.broadcast(values, 0) if is_odd else dist.all_reduce(values)  # operation differs


def size():
    start()
    dist.all_reduce(values[:40] if is_odd else values)  # size differs


def dtype():
    start()
    dist.all_reduce(values.view(torch.int32) if is_odd else values)  # dtype differs


def root():
    start()
    dist.reduce(values, 1 if is_odd else 0)  # root differs


def order():
    start()
    for count in (8, 16) if is_odd else (16, 8):
        dist.all_reduce(values[:count])  # order differs


def group():
    other = dist.new_group()
    dist.all_reduce(values, group=other)
    start()
    dist.all_reduce(values, group=other if is_odd else None)  # group differs


def receives():
    start()
    if rank < 2:
        dist.batch_isend_irecv([dist.P2POp(dist.irecv, values, 1 - rank)])[0].wait()


def lone_call():
    start()
    for step in range(3):
        dist.all_reduce(values)
        if is_odd and step == 1:
            dist.all_reduce(values)  # lone_call differs


def more_batches():
    model = ddp_model()
    for _ in range(2 if is_odd else 1):
        model(values).sum().backward()  # more_batches differs


def skipped_backward():
    model = ddp_model()
    for step in range(2):
        loss = model(values).sum()
        if not (is_odd and step == 1):
            loss.backward()
        dist.all_reduce(loss.detach().clone().unsqueeze(0).repeat(3))


def unused_parameter():
    model = ddp_model()
    for step in range(2):
        model(values, shifts=not (is_odd and step == 1)).sum().backward()
        dist.barrier()


def kernel():
    start()
    if is_odd:
        torch.cuda._sleep(10**12)
    dist.all_reduce(values)


def straggler():
    for _ in range(30):
        time.sleep(0.06 if is_odd else 0)
        dist.all_reduce(values)
        values[0].item()


def restart():
    start()
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        block()
    dist.all_reduce(values)


def healthy():
    model = ddp_model()
    for _ in range(10):
        model(values).sum().backward()
    after, before = (rank + 1) % dist.get_world_size(), (rank - 1) % dist.get_world_size()
    ring = [dist.P2POp(dist.isend, values, after), dist.P2POp(dist.irecv, values.clone(), before)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()


globals()[way]()
dist.barrier() if backend == "gloo" else values[0].item()
stall_limit.lift()
print("finished")
dist.destroy_process_group()
