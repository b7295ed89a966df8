"""The real CUDA wheel of PyTorch, on stand-ins for NVIDIA's libraries."""

import pytest
from support import IMPORTABLE, cuda_stack, line_of, where
from support.hung_jobs import lines_of, marked_lines, write_job

pytestmark = pytest.mark.cuda

TORCHS_ERROR = "Cannot re-initialize CUDA"
LOADER = """
    import torch
    {start}  # armed
    def collate(batch):
        return torch.tensor(batch){in_worker}  # tripped
    for batch in torch.utils.data.DataLoader(range(3), num_workers=1, collate_fn=collate):  # loader
        print(batch.cuda().cpu().item())
"""


def loader(sandbox, start="torch.ones(1).cuda()", in_worker=".cuda()"):
    return write_job(sandbox, "job", LOADER.format(start=start, in_worker=in_worker))


def guard(sandbox, job, *options):
    return sandbox.run(*cuda_stack(), *sandbox.guarded_with(*options), "python", job)


def test_torchs_own_error_omits_the_line(sandbox):
    job = loader(sandbox)
    result = sandbox.run(*cuda_stack(), "python", job)
    assert (result.returncode, TORCHS_ERROR in result.stderr) == (1, True)
    assert f"line {line_of(job, '# armed')}," not in result.stderr


@pytest.mark.parametrize("start", ["torch.ones(1).cuda()", "torch.cuda.is_available()"])
def test_the_finding_has_the_line_that_started_cuda(sandbox, start):
    job = loader(sandbox, start)
    result = guard(sandbox, job)
    assert (result.returncode, TORCHS_ERROR in result.stderr) == (1, True)
    assert f"CUDA was started at job.py:{line_of(job, '# armed')}." in result.stderr
    finding = sandbox.finding()
    assert (finding["problem"], finding["severity"]) == ("cuda-after-fork", "error")
    assert lines_of(finding) == marked_lines(job, forked="# loader")
    assert finding["fixes"][0].startswith('DataLoader(..., multiprocessing_context="spawn")')
    assert [record["status"] for record in sandbox.records("end")] == [0, 1]


def test_an_import_that_starts_cuda_is_named(sandbox):
    sandbox.write("site-packages/kernels.py", "import torch; HAS_GPU = torch.cuda.is_available()")
    job = loader(sandbox, 'sys.path.append("site-packages"); import kernels')
    assert (
        f"started in the import at job.py:{line_of(job, '# armed')}." in guard(sandbox, job).stderr
    )


def test_a_late_install_still_finds_it(sandbox):
    job = loader(
        sandbox,
        f"torch.ones(1).cuda(); import forkguard; forkguard.install(out={str(sandbox.out)!r})",
    )
    result = sandbox.run(*cuda_stack(), "python", job, env=IMPORTABLE)
    assert "(cuda-after-fork" in result.stderr
    assert where(sandbox.finding()) == (str(job), line_of(job, "# loader"))


def test_a_program_that_calls_the_driver_itself(sandbox):
    body = """
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuInit(0)  # armed
        in_child(lambda: sys.exit(driver.cuInit(0)))  # tripped
    """
    job = write_job(sandbox, "job", body)
    assert guard(sandbox, job).returncode == 1
    assert lines_of(sandbox.finding()) == marked_lines(job)


def test_an_error_that_the_job_survives_is_no_finding(sandbox):
    body = """
        import contextlib, torch
        torch.ones(1).cuda()
        def work():
            with contextlib.suppress(RuntimeError):
                torch.ones(1).cuda()
        in_child(work)
    """
    result = guard(sandbox, write_job(sandbox, "job", body))
    assert (result.returncode, result.stderr) == (0, "")
    assert (len(sandbox.records("trip")), sandbox.report()["findings"]) == (1, [])


def test_a_worker_that_stays_on_the_cpu_is_no_finding_even_if_the_job_fails(sandbox):
    job = loader(sandbox, in_worker="")
    job.write_text(job.read_text() + "sys.exit(3)\n")
    result = guard(sandbox, job, "--mode=raise")
    assert (result.returncode, result.stdout, result.stderr) == (3, "0\n1\n2\n", "")
    (fork,) = sandbox.report()["forks"]
    assert fork["verdict"] == "child-may-hang"
    assert "The child must not use CUDA." in str(fork["evidence"])


def test_importing_torch_arms_nothing(sandbox):
    result = guard(sandbox, write_job(sandbox, "job", "import torch; in_child(torch.ones(1).cuda)"))
    assert (result.returncode, result.stderr) == (0, "")
    assert [fork["verdict"] for fork in sandbox.report()["forks"]] == ["safe"]


def test_the_fork_server_makes_the_job_finish(sandbox):
    result = guard(sandbox, loader(sandbox), "--workers=server")
    assert (result.returncode, result.stdout) == (0, "0\n1\n2\n")
    assert sandbox.report()["findings"] == []
