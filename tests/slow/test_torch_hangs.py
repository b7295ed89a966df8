"""Each kind of hang in torch.distributed: on gloo, and on NCCL's stand-ins."""

import re

import pytest
from support import DATA, JOBS, PYTHON, cuda_stack, ml_stack, place, stall_guard, stall_of, where
from support.stacks import CACHE
from support.stall_jobs import ENVIRONMENT, TORCHRUN, causes, ended_stall, stall_script, text_of

JOB = JOBS / "torch_hangs.py"


def launched(backend, way, *options, ranks=3):
    python = "python" if backend == "nccl" else PYTHON
    return [python, *TORCHRUN, "--nproc-per-node", ranks, *options, JOB, backend, way]


def stack_of(backend):
    return cuda_stack() if backend == "nccl" else []


def hang(sandbox, backend, way, ranks=3):
    job = launched(backend, way, ranks=ranks)
    stall = ended_stall(sandbox, *job, stack=stack_of(backend), limit=2)
    assert "MPI" not in text_of(stall)
    return stall


def finish(sandbox, backend, way, *options):
    job = launched(backend, way, *options)
    return sandbox.run(*stack_of(backend), *stall_guard(sandbox, limit=2), *job, env=ENVIRONMENT)


@pytest.mark.parametrize(
    ("backend", "way"),
    [
        *(("gloo", way) for way in ("in_future", "in_store", "in_thread", "in_compiled_code")),
        *(("nccl", way) for way in ("missing", "far_ahead", "in_ddp", "in_fsdp")),
    ],
)
def test_rank_never_gets_to_the_call(sandbox, backend, way):
    stall = hang(sandbox, backend, way, ranks=2)
    assert (causes(stall), where(stall)) == ([([1], "blocked")], place(JOB))


def test_idle_rank_outside_the_group_is_not_blamed(sandbox):
    assert hang(sandbox, "nccl", "in_subgroup")["ranks"] == [1]


@pytest.mark.parametrize(
    ("backend", "way", "cause", "word"),
    [
        ("nccl", "operation", "different-collective", "broadcast"),
        ("nccl", "size", "different-count", "40"),
        ("nccl", "dtype", "different-type", "int32"),
        ("nccl", "order", "different-order", "order"),
        ("nccl", "group", "different-communicator", "same group"),
        ("nccl", "root", "different-root", "root 1"),
        ("gloo", "lone_call", "lone-call", "rank == 0"),
        ("gloo", "more_batches", "extra-step", "drop_last"),
    ],
)
def test_rank_makes_a_different_call(sandbox, backend, way, cause, word):
    stall = hang(sandbox, backend, way)
    assert (causes(stall), where(stall)) == ([([1], cause)], place(JOB, f" {way} differs"))
    assert word in text_of(stall)
    assert "network" not in text_of(stall)


@pytest.mark.parametrize(
    ("backend", "way", "word"),
    [("nccl", "skipped_backward", "backward()"), ("gloo", "unused_parameter", "find_unused")],
)
def test_rank_reduces_no_gradients(sandbox, backend, way, word):
    stall = hang(sandbox, backend, way)
    assert causes(stall) == [([1], "no-gradients")]
    assert word in text_of(stall)


def test_two_ranks_both_receive(sandbox):
    stall = hang(sandbox, "nccl", "receives", ranks=2)
    assert (stall["ranks"], stall["cycle"]) == ([0, 1], [0, 1])


def test_kernel_that_does_not_end_blames_nobody_and_gets_ten_limits(sandbox):
    stall = hang(sandbox, "nccl", "kernel", ranks=2)
    assert stall["ranks"] == []
    assert stall["waited"] >= 20
    assert "a kernel or the network" in text_of(stall)


@pytest.mark.parametrize(("way", "word"), [("dtype", "int32"), ("size", "40")])
def test_mismatch_that_does_not_hang(sandbox, way, word):
    result = finish(sandbox, "gloo", way)
    (found,) = [f for f in sandbox.report()["findings"] if f["severity"] == "error"]
    assert (found["problem"], found["ranks"]) == ("collective-mismatch", [1])
    assert (where(found), word in text_of(found)) == (place(JOB, f" {way} differs"), True)
    assert (result.returncode == 0) == (way == "dtype")  # gloo aborts for a wrong size.


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_straggler(sandbox, backend):
    assert finish(sandbox, backend, "straggler").returncode == 0
    found = sandbox.finding()
    assert (found["problem"], found["severity"], found["ranks"]) == ("straggler", "warning", [1])
    assert int(re.search(r"(\d+)%", found["evidence"][0])[1]) > 30


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_healthy_job_has_no_finding(sandbox, backend):
    result = finish(sandbox, backend, "healthy")
    assert (result.returncode, result.stdout.count("finished")) == (0, 3)
    assert sandbox.report()["findings"] == []


def test_torchrun_is_spared_and_restarts_the_ranks(sandbox):
    result = finish(sandbox, "gloo", "restart", "--max-restarts", 2)
    assert (result.returncode, result.stdout.count("finished")) == (0, 3)
    assert stall_of(sandbox.report()["findings"])["ranks"] == [1]


def test_compile_sees_no_more_frames(sandbox):
    job = sandbox.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

        @torch.compile(backend="eager")
        def step(tensor):
            dist.all_reduce(tensor + 1, async_op=True).wait()
            dist.barrier()
            return tensor * 2

        step(torch.ones(2))
        print(dict(torch._dynamo.utils.counters["frames"]))
    """)
    plain, watched = (
        sandbox.run(*guard, PYTHON, job, env=ENVIRONMENT).stdout
        for guard in ([], stall_guard(sandbox, limit=60))
    )
    assert "total" in plain
    assert watched == plain


@pytest.mark.parametrize(("way", "cause"), [("missing", "blocked"), ("size", "different-count")])
def test_nccl_without_torch(sandbox, build, way, cause):
    stack, libraries = cuda_stack(), CACHE / "nccl-stack/stand-ins"
    linked = [next(libraries.glob(f"lib{name}.so.*")) for name in ("nccl", "cudart")]
    program = build("nccl_stall.c", "nccl_stall", "-g", *linked, f"-Wl,-rpath-link,{libraries}")
    stall = ended_stall(sandbox, "mpirun", "-n", 3, program, way, stack=stack)
    source = DATA / "native/nccl_stall.c"
    assert (causes(stall), where(stall)) == ([([1], cause)], place(source, f"{way} differs"))


def test_jax(sandbox):
    job = stall_script(
        sandbox,
        """
        import threading, jax, numpy
        from jax.experimental.multihost_utils import process_allgather
        rank, port = int(os.environ["RANK"]), int(os.environ["MASTER_PORT"]) + 1
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
        process_allgather(numpy.ones(2))
        stall_limit.apply()
        if rank == 1:
            threading.Event().wait()  # blame
        process_allgather(numpy.ones(2))
    """,
    )
    launcher = ["python", *TORCHRUN, "--nproc-per-node", 2]
    stall = ended_stall(sandbox, *launcher, job, stack=ml_stack(), limit=2)
    assert (stall["ranks"], where(stall)) == ([1], place(job))


def test_lightning_starts_its_own_ranks(sandbox):
    job = stall_script(
        sandbox,
        """
        import threading, lightning, torch

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 1)
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)
            def training_step(self, batch, index):
                if index == 3:
                    stall_limit.apply()
                if index == 3 and self.global_rank == 1:
                    threading.Event().wait()  # blame
                return self.layer(batch).sum()

        trainer = lightning.Trainer(devices=2, strategy="ddp", max_epochs=1, barebones=True)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(20, 2)))
    """,
    )
    stall = ended_stall(sandbox, "python", job, stack=ml_stack(), limit=2)
    assert (stall["ranks"], where(stall)) == ([1], place(job))
