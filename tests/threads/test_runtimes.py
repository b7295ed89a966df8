"""The real libraries that a fork breaks, their healthy twins, and their cures."""

import textwrap
from types import SimpleNamespace
from unittest.mock import ANY

import pytest
from support import Sandbox, line_of, ml_stack, stall_of, wait_until
from support.hung_jobs import (
    findings_by_file,
    has_ended_well,
    lines_of,
    marked_lines,
    side_by_side,
    start_logged,
    wait_for_findings,
    write_job,
)
from support.stall_jobs import ENVIRONMENT, TORCHRUN

pytestmark = pytest.mark.ml

GRPC_SERVER = """
import concurrent.futures, sys, grpc
server = grpc.server(concurrent.futures.ThreadPoolExecutor(2))
echo = {"echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("s", echo)])
print(server.add_insecure_port("127.0.0.1:0"), flush=True)
server.start()
sys.stdin.read()
"""

# Each library's preparation, and an expression that uses its threads.
LIBRARIES = {
    "polars": (
        'import polars; frame = polars.DataFrame({"a": range(100_000)})',
        'frame.group_by(polars.col("a") % 7).len().height',
    ),
    "jax": (
        "import jax.numpy as jnp",
        "float((jnp.ones((600, 600)) @ jnp.ones((600, 600)))[0, 0])",
    ),
    "tokenizers": (
        "from tokenizers import Tokenizer, models; "
        'tokenizer = Tokenizer(models.WordLevel({"a": 0}, "a"))',
        'len(tokenizer.encode_batch(["a"] * 1000))',
    ),
    "torch": ("import torch; torch.set_num_threads(2)", "float(torch.ones(1 << 20).exp().sum())"),
    "sklearn": (
        "import numpy, sklearn.cluster; points = numpy.arange(4000.0).reshape(-1, 2)",
        "round(sklearn.cluster.KMeans(2, random_state=0).fit(points).inertia_)",
    ),
    "grpc": (
        f"""import grpc, subprocess
server = subprocess.Popen([sys.executable, "-c", {GRPC_SERVER!r}], stdin=-1, stdout=-1, text=True)
address, direct = "127.0.0.1:" + server.stdout.readline().strip(), [("grpc.enable_http_proxy", 0)]
channels = []
def connect():
    channels.append(grpc.insecure_channel(address, direct))
    return channels[-1].unary_unary("/s/echo")""",
        'connect()(b"x")',
    ),
    "numpy": ("import numpy", "(numpy.ones((600, 600)) @ numpy.ones((600, 600))).sum()"),
    "arrow": (
        'import pyarrow; table = pyarrow.table({"a": [1, 2] * 100_000})',
        'len(table.group_by("a").aggregate([]))',
    ),
}
PARALLEL = "TOKENIZERS_PARALLELISM=true"

# The library, its variables, the runtime, and a part of the first fix.
DOOMED = {
    "polars": ("polars", [], "polars", 'get_context("spawn")'),
    "jax": ("jax", [], "JAX", 'get_context("spawn")'),
    "tokenizers": ("tokenizers", [PARALLEL], "tokenizers", "unset TOKENIZERS_PARALLELISM"),
    "torch": ("torch", [], "OpenMP", 'get_context("spawn")'),
    "sklearn": ("sklearn", [], "OpenMP", 'get_context("spawn")'),
    "grpc": ("grpc", ["GRPC_ENABLE_FORK_SUPPORT=0"], "gRPC", "GRPC_ENABLE_FORK_SUPPORT=1"),
}

# The library, its variables, what the child does in place of the parent's work, and the verdict.
HEALTHY = {
    "polars_unused": ("polars", [], "expected", "child-may-hang"),
    "jax_unused": ("jax", [], "expected", "child-may-hang"),
    "tokenizers_by_default": ("tokenizers", [], None, "child-may-hang"),
    "torch_on_one_thread": ("torch", [], "torch.set_num_threads(1) or expected", "child-may-hang"),
    # Its handler does not wait for its threads to exit, so either verdict can be right.
    "grpc_with_fork_support": ("grpc", ["GRPC_ENABLE_FORK_SUPPORT=1"], None, ANY),
    "openblas": ("numpy", [], None, "safe"),
    "arrow": ("arrow", [], None, "safe"),
}

LOADER = """
    import torch
    {setup}
    expected = {work}  # armed

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return {work}  # tripped

    for batch in torch.utils.data.DataLoader(Data(), num_workers=1, {options}):  # loader
        assert batch.item() == expected
"""


def write_use(sandbox, name, library, in_child=None):
    """The child must get the parent's value."""
    setup, work = LIBRARIES[library]
    body = f"""{setup}
expected = {work}  # armed
def work():
    value = {in_child or work}  # tripped
    assert value == expected
in_child(work)
"""
    return write_job(sandbox, f"use_{name}", body)


def write_loader(sandbox, library, options="", before=""):
    setup, work = LIBRARIES[library]
    body = textwrap.dedent(LOADER).format(setup=before + setup, work=work, options=options)
    return write_job(sandbox, "train", body)


def command(job, variables):
    return ["env", "OMP_NUM_THREADS=2", *variables, "python", "-Wignore", job]


def doomed_jobs(sandbox):
    jobs = {name: write_use(sandbox, name, case[0]) for name, case in DOOMED.items()}
    return jobs, side_by_side(*(command(jobs[name], case[1]) for name, case in DOOMED.items()))


@pytest.fixture(scope="module")
def hung(tmp_path_factory):
    """The doomed jobs under one `forkguard run`, and without it."""
    sandbox, bare = (Sandbox(tmp_path_factory.mktemp(name)) for name in ("guarded", "bare"))
    (jobs, guarded_words), (bare_jobs, bare_words) = doomed_jobs(sandbox), doomed_jobs(bare)
    try:
        start_logged(bare, *ml_stack(), *bare_words)
        _, output = start_logged(sandbox, *ml_stack(), *sandbox.guarded(), *guarded_words)
        wait_for_findings(sandbox, len(jobs), 180)
        wait_until(lambda: output().count("(fork-deadlock") == len(jobs))
        yield SimpleNamespace(jobs=jobs, bare_jobs=bare_jobs, findings=findings_by_file(sandbox))
    finally:
        sandbox.close()
        bare.close()


@pytest.mark.parametrize("name", DOOMED)
def test_a_doomed_child_is_named_with_its_runtime_and_its_fix(hung, name):
    assert not has_ended_well(hung.bare_jobs[name])
    job, (_, _, runtime, fix) = hung.jobs[name], DOOMED[name]
    finding = hung.findings[str(job)]
    assert (finding["problem"], finding["severity"]) == ("fork-deadlock", "error")
    assert finding["runtime"] == runtime
    assert fix in finding["fixes"][0]
    # gRPC starts its threads with its first channel, inside connect().
    assert lines_of(finding) == marked_lines(
        job, "channels.append" if name == "grpc" else "# armed"
    )


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_twin_is_left_alone(sandbox, name):
    library, variables, in_child, verdict = HEALTHY[name]
    job = write_use(sandbox, name, library, in_child)
    result = sandbox.guard(*command(job, variables), mode="raise", stack=ml_stack())
    assert has_ended_well(job)
    assert "forkguard" not in result.stderr
    report = sandbox.report()
    assert report["findings"] == []
    assert [fork["verdict"] for fork in report["forks"]] == [verdict]


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("torch", "--mode=fix"),
        ("sklearn", "--mode=fix"),
        ("tokenizers", "--mode=fix"),
        ("polars", "--workers=server"),
        ("jax", "--workers=server"),
        ("torch", "--workers=server"),
    ],
)
def test_a_cured_child_gets_the_parents_value(sandbox, name, option):
    job = write_use(sandbox, name, name)
    sandbox.run(*ml_stack(), *sandbox.guarded_with(option), *command(job, DOOMED[name][1]))
    assert has_ended_well(job)
    assert "error" not in [finding["severity"] for finding in sandbox.report()["findings"]]


def test_fix_turns_tokenizers_off_in_the_child_alone(sandbox):
    job = write_use(sandbox, "tokenizers", "tokenizers")
    shows = 'import atexit; atexit.register(os.system, "echo $TOKENIZERS_PARALLELISM")\nin_child('
    job.write_text(job.read_text().replace("\nin_child(", f"\n{shows}"))
    result = sandbox.guard(*command(job, [PARALLEL]), mode="fix", stack=ml_stack())
    assert (result.returncode, result.stdout) == (0, "true\n")


def test_a_dataloaders_worker_is_safe_until_it_asks_for_more_threads(sandbox):
    healthy = sandbox.guard(
        "python", write_loader(sandbox, "torch"), mode="raise", stack=ml_stack()
    )
    assert (healthy.returncode, healthy.stderr) == (0, "")
    job = write_loader(sandbox, "torch", "worker_init_fn=lambda _: torch.set_num_threads(2)")
    doomed = sandbox.guard("python", job, mode="raise", stack=ml_stack())
    assert doomed.returncode == 1
    finding = sandbox.finding()
    assert lines_of(finding) == marked_lines(job, forked="# loader")
    assert finding["fixes"][0].startswith('DataLoader(..., multiprocessing_context="spawn")')


def test_each_ranks_worker_is_named_and_a_stall_gives_the_same_cause(sandbox):
    start = 'import torch.distributed as dist; dist.init_process_group("gloo")\n'
    job = write_loader(
        sandbox, "polars", before=f"{start}dist.get_rank() == 1 and dist.barrier()\n"
    )
    guard = sandbox.guarded_with("--stall-after=20", "--kill-on-stall")
    launch = ["python", *TORCHRUN, "--nproc-per-node=3"]
    result = sandbox.run(*ml_stack(), *guard, *launch, job, env=ENVIRONMENT, timeout=240)
    assert result.returncode == 124
    findings = sandbox.report()["findings"]
    (deadlock,) = [found for found in findings if found["problem"] == "fork-deadlock"]
    assert (deadlock["ranks"], deadlock["runtime"]) == ([0, 2], "polars")
    assert lines_of(deadlock) == marked_lines(job, forked="# loader")
    assert deadlock["evidence"][0] in " ".join(stall_of(findings)["evidence"])
    assert f"train.py:{line_of(job, '# tripped')} in __getitem__" in result.stderr
