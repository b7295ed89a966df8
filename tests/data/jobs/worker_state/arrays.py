"""NumPy and PyTorch."""

import collections
import os
from multiprocessing import shared_memory

from probing import fork, in_worker, run_probes, start_server

start_server("before-import")
import numpy  # noqa: E402
import torch  # noqa: E402
import torch.distributed  # noqa: E402

start_server("after-import")


def probe_writes_to_shared_memory():
    raw = fork.RawArray("d", 6)
    block = shared_memory.SharedMemory(create=True, size=16)
    mapped = numpy.memmap("mapped", "f8", "w+", shape=3)
    shared = torch.zeros(3).share_memory_()
    from_file = torch.from_file("mapped", shared=True, size=3, dtype=torch.float64)
    views = [
        torch.from_numpy(numpy.frombuffer(raw))[:1],
        numpy.frombuffer(raw)[1::2],
        torch.frombuffer(raw, dtype=torch.float64, offset=16, count=1),
        numpy.ndarray(2, "f8", block.buf),
        torch.from_numpy(mapped)[:1],
        numpy.asarray(mapped)[1:2],
        from_file[2:],
        shared.numpy()[:1],
        torch.from_numpy(shared.numpy()[1:]),
    ]

    def work():
        for number, view in enumerate(views, 1):
            view[:] = number
        mapped.flush()

    in_worker(work)
    found = list(raw), views[3].tolist(), mapped.tolist(), shared.tolist()
    views.clear()
    block.unlink()
    return found


def probe_views_of_private_memory():
    found = []
    for size in (4, 100_000):
        whole, data = numpy.zeros((2, size)), bytearray(size)
        objects = numpy.array([None, None])
        views = whole[1, ::-1], whole.T[0], torch.from_numpy(whole)[0, 1:]
        views += numpy.frombuffer(data, "u1"), objects[1:]

        def work(whole=whole, data=data, objects=objects, views=views):
            for number, view in enumerate(views, 1):
                view[0] = number
            return whole[:, [0, 1, -1]].tolist(), data[0], objects.tolist()

        found += in_worker(work), whole.sum()
    return found


def probe_tensor_over_a_bytearray():
    tensor = torch.frombuffer(bytearray(b"ab"), dtype=torch.uint8)
    return in_worker(tensor.tolist)


def probe_mapped_checkpoint():
    torch.save(torch.arange(3), "checkpoint")
    loaded = torch.load("checkpoint", mmap=True)
    return in_worker(lambda: loaded.add_(1).tolist()), loaded.tolist()


def probe_kinds_of_array():
    class Measured(numpy.ndarray):
        def __array_finalize__(self, source):
            self.unit = getattr(source, "unit", None)

    lengths = numpy.zeros(3).view(Measured)
    lengths.unit = "mm"
    frozen = numpy.broadcast_to(numpy.arange(2), (2, 2))
    masked = numpy.ma.array([1, 2, 3], mask=[0, 1, 0], fill_value=9)
    others = [
        numpy.array(1.5),
        numpy.zeros((0, 2)),
        numpy.array(["2020-01-01"], "M8[D]"),
        numpy.array(["a", "bc"]),
        numpy.array(["a long string that is stored elsewhere"], "T"),
        numpy.arange(3, dtype=">i4"),
        numpy.rec.array([(1, 2.0)], names="a,b"),
        numpy.asfortranarray(numpy.eye(2)),
    ]
    return in_worker(
        lambda: (
            (lengths[1:].unit, frozen.flags.writeable, frozen.strides, masked.filled().tolist()),
            [(repr(array), array.flags.f_contiguous) for array in others],
        )
    )


def probe_tensors():
    model = torch.nn.Linear(2, 1)
    model(torch.ones(2)).backward()
    model.bias.register_hook(lambda gradient: 10 * gradient)
    model.weight.note = "kept"
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.note = "kept"
    sparse, generator = torch.eye(2).to_sparse(), torch.Generator().manual_seed(3)

    def work():
        model(torch.ones(2)).backward()
        gradients = model.weight.grad.tolist(), model.bias.grad.tolist()
        notes = model.weight.note, optimizer.note
        return (
            gradients,
            notes,
            sparse.to_dense().tolist(),
            torch.rand(1, generator=generator).item(),
        )

    return in_worker(work)


def probe_random_state():
    numpy.random.seed(1), numpy.random.normal(), torch.manual_seed(2)
    generator = numpy.random.default_rng(3)
    return in_worker(lambda: (numpy.random.normal(), torch.rand(1).item(), generator.random()))


def probe_reseeding_in_a_data_loader():
    class Noise(torch.utils.data.IterableDataset):
        def reseed(self):
            self.generator = numpy.random.default_rng()

        def __iter__(self):
            return iter(self.generator.random(2))

    noise = Noise()
    noise.reseed()
    os.register_at_fork(after_in_child=noise.reseed)
    loader = torch.utils.data.DataLoader(noise, num_workers=2, multiprocessing_context=fork)
    return len({number.item() for _ in range(2) for number in loader})


def probe_rank_in_a_process_group():
    distributed = torch.distributed
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    found = in_worker(
        lambda: (distributed.is_initialized(), distributed.get_rank(), distributed.get_world_size())
    )
    distributed.destroy_process_group()
    return found


def probe_operators_that_the_rank_has_used():
    torch.ops.aten.cumprod(torch.ones(1), 0)
    return in_worker(lambda: torch.ops.aten.cumprod(torch.ones(2), 0).tolist())


def probe_modes():
    found = []
    for mode in (torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")):
        with mode():
            product = in_worker(lambda: repr(torch.eye(1, requires_grad=True) @ torch.eye(1)))
            found.append(product)
    with torch.device("meta"):
        return found, in_worker(lambda: torch.ones(1).device.type)


def probe_settings():
    numpy.seterr(divide="raise"), numpy.set_printoptions(precision=2)
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(torch.float64)
    torch.set_printoptions(precision=1)
    torch.set_flush_denormal(True)
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled, torch.backends.cudnn.benchmark = False, True
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.mkldnn.conv.fp32_precision = "bf16"
    torch.autograd.set_detect_anomaly(True)
    torch.serialization.add_safe_globals([collections.deque])
    torch.multiprocessing.set_sharing_strategy("file_system")
    torch.hub.set_dir("hub")
    return in_worker(
        lambda: (
            (numpy.geterr()["divide"], str(numpy.ones(1) / 3), repr(torch.ones(1) / 3)),
            (torch.get_deterministic_debug_mode(), torch.get_float32_matmul_precision()),
            (
                torch.tensor([1e-323]).mul(1).item(),
                torch.get_num_threads(),
                torch.get_default_dtype(),
            ),
            (torch.backends.mkldnn.enabled, torch.backends.cudnn.benchmark),
            (torch.backends.cudnn.allow_tf32, torch.backends.mkldnn.conv.fp32_precision),
            (torch.is_anomaly_enabled(), torch.multiprocessing.get_sharing_strategy()),
            (collections.deque in torch.serialization.get_safe_globals(), torch.hub.get_dir()),
        )
    )


run_probes(globals())
