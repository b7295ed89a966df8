"""What explain concludes. The logs and their expected answers are model-written."""

import sys
import textwrap

import pytest
from support import REPOSITORY

from forkguard.catalogue import SHIM_PROBLEMS, from_logs
from forkguard.diagnosis.logs.explanation import explain
from forkguard.diagnosis.logs.problems import LOG_PROBLEMS
from forkguard.diagnosis.logs.scan import SIGNATURES
from forkguard.diagnosis.logs.signatures import Signature

ABORT = "the Libfabric EFA provider is operating in\n{}\nYour job will now abort.\n"
OLD_ABORT = ABORT.format("is called, you will need to set")
STALL = "One or more tensors were submitted by some, and are waiting for remainder of ranks for\n"
WARNING = 'a "fork()" call.  Open MPI is currently\nThe process that invoked fork was:\n'
SEGFAULT = "RuntimeError: DataLoader worker (pid 71) is killed by signal: Segmentation fault.\n"
LOST = "[n1][[9,1],0] mca_btl_tcp_frag_recv: readv failed: Connection reset by peer (104)\n"
INIT = "*** An error occurred in MPI_Init_thread\n[n1:512] Local abort before MPI_INIT completed\n"
AGAIN = "getting local rank failed\n--> Returned value No permission (-17)\n"
STEPS = "step 11 loss 0.4\nstep 12 loss 0.3\n"
NO_MEMORY = "OSError: [Errno 12] Cannot allocate memory"


def on(rank, text):
    return textwrap.indent(text, f"[1,{rank}]<stderr>:")


def traceback(source, error, file="/app/train.py"):
    frame = f'  File "{file}", line 7, in go\n    {source}\n'
    return f"Traceback (most recent call last):\n{frame}{error}\n"


def exited(rank):
    return f"  Process name: [[9,1],{rank}]\n  Exit code:    1\n"


def signalled(rank, number):
    return f"mpirun noticed that process rank {rank} with PID 5 exited on signal {number}.\n"


def ours(problem, outcome=""):
    return (
        f"forkguard[2]: any words ({problem}; rank 2, n1, pid 5){outcome}\n"
        "forkguard[2]:   at       my job/train.py:31 in main    for batch in loader:\n"
    )


BUG = traceback("shape[3]", "IndexError: tuple index out of range")


@pytest.fixture
def read(tmp_path):
    def explained(text):
        (tmp_path / "job.log").write_text(text)
        return explain([str(tmp_path / "job.log")])

    return explained


def conclusions(explanation):
    return "; ".join(
        f"{role} {finding.severity} {finding.problem} {list(finding.ranks)}"
        for finding, role, *_ in explanation.findings
    )


CASES = {
    "untagged abort": (OLD_ABORT + signalled(5, 6), "cause error efa-fork-abort [5]"),
    "abort under srun": (
        OLD_ABORT + "srun: error: n1: tasks 2-3,6: Aborted\nsrun: error: n2: task 0: Terminated\n",
        "cause error efa-fork-abort [2, 3, 6]",
    ),
    "abort under Intel MPI": (
        OLD_ABORT + "=  BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES\n"
        "=  RANK 4 PID 9 RUNNING AT n1\n=  KILLED BY SIGNAL: 6 (Aborted)\n",
        "cause error efa-fork-abort [4]",
    ),
    "srun labels nodes under torchrun": (
        textwrap.indent(
            OLD_ABORT + "torch.distributed.elastic failed\nRoot Cause (first observed failure):\n"
            "[0]:\n  rank      : 13 (local_rank: 5)\n  exitcode  : -6 (pid: 9)\n",
            "1: ",
        ),
        "cause error efa-fork-abort [13]",
    ),
    "only the abort's stack": (
        on(1, "libc.so.6(abort+0xd3)\nlibfabric.so.1(+0x7c)\nlibc.so.6(__libc_fork+0x3a)\n"),
        "cause error efa-fork-abort [1]",
    ),
    "an early warning is not the cause": (
        WARNING + "Local host: [[9,1],0] (PID 4)\n" + on(3, BUG) + exited(3),
        "other warning ompi-fork-warning [0]",
    ),
    "the old warning": (
        "An MPI process has made " + WARNING + "Local host: n1 (PID 4)\nMPI_COMM_WORLD rank: 12\n",
        "other warning ompi-fork-warning [12]",
    ),
    "an exception came first": (
        on(2, BUG) + on(0, LOST) + on(1, OLD_ABORT) + exited(2),
        "consequence error mpi-peer-lost [2]; other error efa-fork-abort [1]",
    ),
    "a caught exception came first": (
        on(2, BUG + STEPS) + on(1, OLD_ABORT),
        "cause error efa-fork-abort [1]",
    ),
    "the launcher says which crash came first": (
        on(1, OLD_ABORT) + on(4, traceback("os.fork()", NO_MEMORY)) + exited(4),
        "cause error fork-enomem [4]; other error efa-fork-abort [1]",
    ),
    "a killed peer": (on(0, LOST) + signalled(3, 9), "consequence error mpi-peer-lost [3]"),
    "a bystander exits first": (on(0, LOST) + exited(0), "cause error mpi-peer-lost []"),
    "gloo": (
        on(
            0,
            traceback(
                "x()", "RuntimeError: [gloo/transport/tcp/pair.cc:5] Connection closed by peer"
            ),
        )
        + on(1, BUG),
        "consequence error mpi-peer-lost [1]",
    ),
    "missing ranks by operation": (
        STALL + "Stalled ops:\na [missing ranks: 1, 12]\nb [missing ranks: 3]\n",
        "cause error stall [1, 3, 12]",
    ),
    "stalled ranks, untagged": (
        STALL + "Stalled ranks:\n1: [a, b]\nbeat 4: [waiting]\n10: [a]\n",
        "cause error stall [1, 10]",
    ),
    "stalled ranks under srun": (
        textwrap.indent(STALL + "Stalled ranks:\n5: [a]\n", "0: ") + "3: [idle]\n",
        "cause error stall [5]",
    ),
    "the highest rank is not ready": (
        "world size 4\n" + STALL + "Stalled ops: a [ready ranks: 1, 0, 2]\n",
        "cause error stall [3]",
    ),
    "a stall that cleared": (STALL + "Missing ranks:\n1: [a]\n" + STEPS, "other warning stall [1]"),
    "only the missing rank goes on": (
        on(0, STALL + "Missing ranks:\n1: [a]\n") + on(1, STEPS + "training finished\n"),
        "cause error stall [1]",
    ),
    "the last stall counts": (
        STALL + "Missing ranks:\n0: [a]\n" + STEPS + STALL + "Missing ranks:\n3: [b]\n",
        "cause error stall [3]",
    ),
    "a stall cleared before the abort": (
        on(0, STALL + "Missing ranks:\n1: [a]\n" + STEPS) + on(2, OLD_ABORT),
        "cause error efa-fork-abort [2]; other warning stall [1]",
    ),
    "a stall for a dead rank": (
        on(1, BUG) + on(0, STALL + "Missing ranks:\n1: [a]\n"),
        "consequence error stall [1]",
    ),
    "subprocess without memory": (
        traceback("self.pid = _posixsubprocess.fork_exec(", NO_MEMORY) + exited(1),
        "cause error fork-enomem [1]",
    ),
    "a fork that was tried again": (
        on(1, traceback("os.fork()", NO_MEMORY) + STEPS),
        "other warning fork-enomem [1]",
    ),
    "MPICH fails to start": (
        "[2] Abort(1): Fatal error in internal_Init_thread: Other MPI error\n",
        "cause error mpi-init-failed [2]",
    ),
    "the same pid starts MPI twice": (
        on(1, "up, pid 512\n" + AGAIN + INIT),
        "cause error exec-after-mpi-init [1]; consequence error mpi-init-failed [1]",
    ),
    "a restart by the scheduler": (
        "restarting job\n" + on(1, INIT),
        "cause error mpi-init-failed [1]",
    ),
    "silence after an exec": (
        on(0, "hvd.init() done\n") + on(2, "calling os.execv\n") + "CANCELLED DUE TO TIME LIMIT\n",
        "cause error exec-after-mpi-init [2]",
    ),
    "a restart whose help text was lost": (
        on(1, "restarting\n" + INIT),
        "cause error exec-after-mpi-init [1]; consequence error mpi-init-failed [1]",
    ),
    "torchrun names an unrelated exception": (
        textwrap.indent(BUG, "[rank2]: ")
        + textwrap.indent(OLD_ABORT, "[rank1]: ")
        + "torchrun (first observed failure):\n rank : 2\n exitcode : 1 (pid: 9)\n",
        "other error efa-fork-abort [1]",
    ),
    "the size stands deep in the log": (
        "installing\n" * 9000 + "world size 4\n" + "loading\n" * 9000 + "a [ready ranks: 0, 1, 2]",
        "cause error stall [3]",
    ),
    "an indented summary": (
        "    forkguard: warning: cured (efa-fork-abort; 1 fork on rank 1), skipped\n",
        "other warning efa-fork-abort [1]",
    ),
    "an export as CSV": (
        '17,[0]<stderr>:Missing ranks:\n18,"[0]<stderr>:2: [a, b]"\n19,"[0]<stderr>:5: [a, b]"\n',
        "cause error stall [2, 5]",
    ),
    "our message behind an unknown prefix": (
        textwrap.indent(ours("efa-fork-abort"), "[ci] "),
        "cause error efa-fork-abort [2]",
    ),
    "a refusal that was caught": (
        ours("efa-fork-abort", ", refused"),
        "other error efa-fork-abort [2]",
    ),
    "a fork with an unknown verdict": (
        ours("efa-fork-abort", ", undecided"),
        "other warning efa-fork-abort [2]",
    ),
    "a fork that only a profile makes fatal": (
        ours("efa-fork-abort", ", assumed"),
        "other error efa-fork-abort [2]",
    ),
    "a restart that the summary clears": (
        ours("exec-after-mpi-init")
        + "forkguard: warning: any words (exec-after-mpi-init; 2 restarts on ranks 1, 2)\n"
        + "forkguard:   at       my job/train.py:31 in main\n",
        "other warning exec-after-mpi-init [2]",
    ),
    "may crash": (
        ours("child-segfault"),
        "other error child-segfault [2]",
    ),
    "did crash": (
        ours("child-segfault", ", crashed") + on(2, SEGFAULT),
        "cause error child-segfault [2]",
    ),
    "only our summary": (
        "forkguard: error: libfabric aborts (efa-fork-abort; 4 forks on ranks 0-2, 7)\n",
        "cause error efa-fork-abort [0, 1, 2, 7]",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_conclusion(read, name):
    text, expected = CASES[name]
    assert conclusions(read(text)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "authentication is handled by the provider\n",
        "needs Linux Kernel 5.13+ for EFA\n",
        "Open MPI is currently at release 5\n",
        "Missing ranks: none\nStalled ranks: 0\n",
        "urllib3: Connection reset by peer, retrying\n",
        "Signal: Segmentation fault (11)\nRDMAV_FORK_SAFE=1\n" + signalled(1, 11),
        "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.\n",
        "start method spawn\nFI_PROVIDER=efa\n" + SEGFAULT,
        "NCCL INFO Using network Socket\n" + SEGFAULT,
        "efa:mr: Unable to register MR: Cannot allocate memory\n",
        traceback("mmap.mmap(-1, size)", NO_MEMORY),
        traceback("os.fork()", "BlockingIOError: [Errno 11] Resource temporarily unavailable"),
        "mpirun -n 2 job\nre-exec with a new LD_LIBRARY_PATH\n" + STEPS,
        "forkguard[0]: safe fork at a.py:1 in f, through os.fork\n",
        "MPI is not started yet: re-exec\n" + "wrote a file\n" * 5,
        "efa:domain: ibv_fork_init failed\n",
    ],
)
def test_similar_messages_are_not_findings(read, text):
    assert conclusions(read(text)) == ""


def test_an_unrelated_exception_is_named_as_the_end(read):
    ending = read(BUG + exited(3)).ending
    assert (ending.problem, ending.summary) == (None, "rank 3 raised IndexError")
    assert ending.where == ("/app/train.py", 7, "go")


@pytest.mark.parametrize(
    ("wording", "release", "has_variable"),
    [
        ("is called, you will need", "1.11.0", False),
        ("the application must handle memory registrations", "1.11.1 to 1.12.1", False),
        ("is called please set", "1.13.0", True),
        ("2) Use Linux Kernel 5.13+", "1.13.1 or newer", True),
    ],
)
def test_the_wording_gives_the_release_and_the_cure(read, wording, release, has_variable):
    advice = read(ABORT.format(wording)).findings[0].finding.advice
    assert f"The wording is that of libfabric {release}." in advice.why
    assert any("FI_EFA_FORK_SAFE=1" in fix for fix in advice.fixes) == has_variable
    assert any("FI_EFA_FORK_SAFE=1" in text for text in advice.no_help) != has_variable


@pytest.mark.parametrize(
    ("text", "cure"),
    [
        ("fork support fails when they are handled by the provider.", "unset RDMAV_FORK_SAFE"),
        ("EFA: huge page is incompatible with it", "export FI_EFA_USE_HUGE_PAGE=0"),
    ],
)
def test_an_abort_at_start_gets_no_advice_about_forks(read, text, cure):
    advice = read(text).findings[0].finding.advice
    assert advice.fixes[0].startswith(cure)
    assert not advice.risky and not any("posix_spawn" in fix for fix in advice.fixes)


@pytest.mark.parametrize("clue", ["", "NET/OFI Selected Provider is efa\n"])
def test_efa_advice_needs_evidence_of_efa(read, clue):
    advice = read(clue + traceback("os.fork()", NO_MEMORY)).findings[0].finding.advice
    assert ("EFA" in str(advice)) == bool(clue)


def test_a_worker_segfault_without_rdma_is_not_blamed_on_rdma(read):
    advice = read(SEGFAULT).findings[0].finding.advice
    assert "as likely" in advice.why[0] and "FORK_SAFE" not in str(advice)


@pytest.mark.parametrize(
    ("clue", "said", "unsaid"),
    [
        ("export CXI_FORK_SAFE=1", "CXI_FORK_SAFE keeps", "RDMAV"),
        ("NCCL INFO NET/IB : Using [0]mlx5_0:1/IB", "rdma-core 51", "UCX_IB_FORK_INIT"),
        ("export FI_EFA_FORK_SAFE=1", "unless the kernel has copy-on-fork", "turned that on"),
    ],
)
def test_a_worker_segfault_is_blamed_on_what_the_log_shows(read, clue, said, unsaid):
    advice = str(read(f"{clue}\n{SEGFAULT}").findings[0].finding.advice)
    assert said in advice and unsaid not in advice


def test_every_rank_missing_means_that_names_differ(read):
    text = "horovodrun -np 2 job\n" + STALL + "Missing ranks:\n0: [a]\n1: [b]\n"
    assert "same name" in read(text).findings[0].finding.advice.fixes[0]


def test_faulthandler_gives_the_line_of_an_abort(read):
    dump = (
        "Fatal Python error: Aborted\n\nThread 0x1 (most recent call first):\n"
        '  File "/app/other.py", line 1 in idle\n\nCurrent thread 0x2 (most recent call first):\n'
        '  File "/usr/lib/python3.8/subprocess.py", line 1639 in _execute_child\n'
        '  File "/app/train.py", line 9 in main\n  File "/app/train.py", line 30 in <module>\n'
    )
    finding = read(OLD_ABORT + dump).findings[0].finding
    assert finding.where == ("/app/train.py", 9, "main")
    assert any("Python 3.10 or newer" in fix for fix in finding.advice.fixes)


@pytest.mark.parametrize("problem", SHIM_PROBLEMS)
def test_our_own_message_is_repeated_whatever_its_words(read, problem):
    lines = ("why      a", "         b", "stack    c", "         d", "fix      e", "no help  f")
    text = ours(problem) + "".join(f"forkguard[2]:   {line}\n" for line in lines)
    finding = read(text).findings[0].finding
    assert finding.advice == ("any words", ("a", "b"), ("e",), (), ("f",))
    assert (finding.ranks, finding.where) == ((2,), ("my job/train.py", 31, "main"))


def test_every_signature_is_searched_for():
    modules = [module for name, module in sys.modules.items() if "forkguard.diagnosis." in name]
    declared = {v for module in modules for v in vars(module).values() if isinstance(v, Signature)}
    assert declared and all(signature in SIGNATURES for signature in declared)


@pytest.mark.parametrize("problem", from_logs.PROBLEMS)
def test_each_problem_has_a_module_and_a_page(problem):
    assert LOG_PROBLEMS[problem].lines
    assert (REPOSITORY / f"docs/problems/{problem}.md").read_text().startswith(f"# {problem}: ")


def test_a_nodes_label_around_torchrun_is_not_the_rank_that_aborted(read):
    failed = "failed (exitcode: -6) local_rank: 3 (pid: 71) of binary: python\n"
    log = textwrap.indent(
        f"{OLD_ABORT}torch.distributed.elastic.multiprocessing.api: {failed}", "1: "
    )
    finding = read(log).findings[0].finding
    assert (finding.problem, 1 in finding.ranks) == ("efa-fork-abort", False)
