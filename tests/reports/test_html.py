"""The HTML report of real runs, as Chromium shows it."""

import contextlib
import json
import os
import shutil

import pytest
from explain.test_stalls_across_hosts import on_two_hosts
from support import (
    DATA,
    FORKGUARD,
    HEALTHY_MPI,
    JOBS,
    PYTHON,
    Sandbox,
    efa_stack,
    line_of,
    stall_guard,
)

pytestmark = pytest.mark.chromium

MPIRUN = ["mpirun", "-n", "2"]
HOSTILE = (
    '</title></style><script>document.title="ran"</script>]]>--><img src=x onerror=alert(1)>'
    "\"'{{7*7}}\x1b[31m\u202e\udcff\n" + "w" * 300
)
AS_SHOWN = HOSTILE.partition("\x1b")[0] + "\\x1b[31m\\u202e\\xff\\x0a"

LOWEST_CONTRAST = """() => {
    const channels = colour => colour.match(/[\\d.]+/g).map(Number);
    const linear = c => c <= 10 ? c / 255 / 12.92 : ((c / 255 + 0.055) / 1.055) ** 2.4;
    const light = colour => {
        const [r, g, b] = channels(colour).map(linear);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = element => {
        const colour = getComputedStyle(element).backgroundColor;
        return channels(colour)[3] === 0 ? behind(element.parentElement) : colour;
    };
    const hasText = e => [...e.childNodes].some(n => n.nodeType === 3 && n.data.trim());
    const ratios = [...document.querySelectorAll("body *")].filter(hasText).map(element => {
        const style = getComputedStyle(element);
        const ink = element instanceof SVGElement ? style.fill : style.color;
        const ratio = light(ink) / light(behind(element));
        return Math.max(ratio, 1 / ratio);
    });
    return [Math.min(...ratios), light(behind(document.body))];
}"""


@pytest.fixture(scope="module")
def chromium():
    """Host name lookups are disabled, so the browser sends nothing off this machine."""
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium")
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=flags)
        yield browser
        browser.close()


@pytest.fixture
def show(chromium, sandbox):
    """Run a command with --format html and open the page, which must request and run nothing."""
    context, unexpected = chromium.new_context(), []
    path = sandbox.directory / "page.html"

    def open_page(*words, status=1, **options):
        result = sandbox.run(FORKGUARD, *words, "--format", "html", **options)
        assert result.returncode == status and "Traceback" not in result.stderr
        path.write_text(result.stdout, "ascii")
        page = context.new_page()
        page.on("request", lambda sent: sent.url == path.as_uri() or unexpected.append(sent.url))
        for event in ("console", "dialog", "pageerror"):  # Policy violations go to the console.
            page.on(event, lambda what: unexpected.append(what))
        page.goto(path.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
        assert not page.locator("script, img, iframe, [src], [style], [onerror]").count()
        assert not unexpected
        return page

    yield open_page
    context.close()


@contextlib.contextmanager
def project(tmp_path_factory, *jobs):
    box = Sandbox(tmp_path_factory.mktemp("project"))
    for job in jobs:
        shutil.copy(JOBS / job, box.directory)
    with contextlib.closing(box):
        yield box


@pytest.fixture(scope="module")
def aborted(tmp_path_factory):
    with project(tmp_path_factory, "pool_job.py") as box:
        # Keep mpirun from killing the slower rank, before it forks, when the other aborts.
        keep_going = {
            "OMPI_MCA_orte_abort_on_non_zero_status": 0,
            "OMPI_MCA_orte_enable_recovery": 1,
        }
        box.guard(*MPIRUN, PYTHON, "pool_job.py", stack=efa_stack(), env=keep_going)
    return box


@pytest.fixture(scope="module")
def stalled(tmp_path_factory):
    with project(tmp_path_factory, "stall_mpi.py", "stall_limit.py") as box:
        box.run(*MPIRUN, *stall_guard(box, limit=2), PYTHON, "stall_mpi.py", env=HEALTHY_MPI)
    return box


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_text_contents()]


def lane(page, heading):
    (text,) = [text for text in texts(page, ".lane") if text.startswith(f"{heading} ")]
    return text


def read(box):
    files = sorted(box.out.glob("*.jsonl"))
    return [[json.loads(line) for line in path.read_text().splitlines()] for path in files]


def write(box, files):
    for number, records in enumerate(files):
        box.write(f"records/node-{number}-1.jsonl", "".join(f"{json.dumps(r)}\n" for r in records))


def of_rank(files, rank):
    return [records for records in files if records[0].get("rank") == rank]


def as_rank(records, rank, size):
    """Return the records as another rank's, on a host whose clock is hours off."""
    changes = {"rank": rank, "world_size": size, "host": f"node{rank // 8}", "pid": rank + 1}
    return [
        {
            **record,
            **{key: changes[key] for key in changes if key in record},
            "time_us": record["time_us"] + rank // 8 * 3600 * 10**6,
            "groups": [{**g, "rank": rank, "size": size} for g in record.get("groups", ())],
        }
        for record in records
    ]


def assert_readable(page):
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        contrast, background = page.evaluate(LOWEST_CONTRAST)
        assert contrast >= 4.5
        assert (background > 0.5) == (scheme == "light")
    for width in (320, 720, 1280):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.efa
def test_an_abort_shows_its_line_timeline_tree_and_stack(show, aborted):
    page = show("report", aborted.out, cwd=aborted.directory)
    line = line_of(JOBS / "pool_job.py")
    sections = page.locator("section").evaluate_all("all => all.map(one => one.id)")
    assert sections == ["findings", "timeline", "processes", "stacks", "forks"]
    assert page.title() == "forkguard: 1 error"
    assert texts(page, ".finding figcaption") == [f"pool_job.py:{line} in main"]
    assert "Pool(2)" in texts(page, ".line.blamed")[0]
    assert "TABLE.update" in texts(page, ".finding figure")[0]
    assert "--mode fix" in texts(page, ".choices")[0]

    timeline = lane(page, "ranks 0, 1")
    steps = ["1.11.0 is loaded", "arms a fork handler", f"fork (will-abort) at pool_job.py:{line}"]
    assert sorted(steps, key=timeline.index) == steps
    marks = [page.locator(f".event.{kind} circle").first for kind in ("fabric", "fork.error")]
    assert marks[0].bounding_box()["x"] < marks[1].bounding_box()["x"]
    (ranks,) = texts(page, ".tree > li > ul > li")
    assert "ranks 0, 1" in ranks and "fork: will-abort" in ranks
    assert texts(page, ".frames code")[-1] == "main()"
    assert_readable(page)


@pytest.mark.mpi
def test_a_stall_shows_the_missing_rank_its_child_and_the_waiting_ranks(show, stalled):
    def at(marker):
        return f"at stall_mpi.py:{line_of(JOBS / 'stall_mpi.py', marker)}"

    page = show("report", stalled.out, cwd=stalled.directory)
    assert "rank 1 is stuck" in texts(page, ".finding h3")[0]
    assert f"stall: waiting for a child {at('blame')}" in lane(page, "rank 1")
    assert f"stall: waiting in allreduce {at('.allreduce(')}" in lane(page, "rank 0")
    assert f"forked {at('writer.start')}" in texts(page, ".tree ul li")[0]
    lines = set(texts(page, ".frames .blamed code"))
    assert lines >= {"writer.join()", "with cache_lock:", "MPI.COMM_WORLD.allreduce(step)"}
    assert_readable(page)


def test_a_divergence_has_its_wait_graph_and_the_calls_side_by_side(show):
    page = show("report", DATA / "samples/records-format-1-calls")
    assert texts(page, ".waits .guilty .who") == ["rank 1"]
    assert len(texts(page, ".waits .who")) == 3
    assert page.locator(".waits > path").count() >= 2
    assert texts(page, ".calls th") == ["Number", "ranks 0, 2", "rank 1"]
    _, usual, odd = texts(page, ".calls .differs td")
    assert ("root 0" in usual, "root 1" in odd, texts(page, ".calls .blamed")) == (
        True,
        True,
        [odd],
    )
    assert_readable(page)


@pytest.mark.mpi
def test_a_thousand_ranks_are_merged_whatever_their_clocks(show, sandbox, stalled):
    files = read(stalled)
    ranks = [(rank, of_rank(files, int(rank == 1))) for rank in range(1000)]
    write(sandbox, [as_rank(records, rank, 1000) for rank, own in ranks for records in own])
    page = show("report", sandbox.out)
    assert texts(page, ".lane h3") == ["rank 1 on node0", "ranks 0, 2-999 999 ranks on 125 hosts"]
    assert all(label.endswith(" s") for label in texts(page, ".axis text"))
    assert len(page.content()) < 50_000
    assert_readable(page)


@pytest.mark.efa
def test_ranks_that_all_differ_make_a_bounded_page(show, sandbox, aborted):
    (records,) = of_rank(read(aborted), 0)
    files = [as_rank(records, rank, 250) for rank in range(250)]
    for rank, own in enumerate(files):
        own[:] = [
            {**r, "where": {**r["where"], "line": rank}} if r.get("where") else r for r in own
        ]
    write(sandbox, files)
    page = show("report", sandbox.out)
    assert page.title() == "forkguard: 250 errors"
    assert "Not shown: 150 more findings." in texts(page, "#findings > p")
    assert "Not shown: 226 more timelines, of ranks 24-249." in texts(page, "#timeline > p")
    assert page.locator(".finding").count() == 100


def test_a_clean_run_shows_its_forks_deaths_and_exit(show, sandbox):
    job = """
        import os, signal
        for _ in range(3):
            child = os.fork()
            if child == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            os.waitpid(child, 0)
    """
    sandbox.run(*stall_guard(sandbox, limit=600), PYTHON, sandbox.write("job.py", job))
    page = show("report", sandbox.out, status=0)
    assert page.title() == "forkguard: No findings"
    assert texts(page, ".event p") == [
        "fork (safe) at job.py:4 (3 times)",
        "SIGKILL kills a child that was forked at job.py:4 in <module> (3 times)",
        "exits with status 0",
    ]
    assert texts(page, ".tree ul b") == ["3 \xd7 child"]
    assert_readable(page)


MARKED_JOB = """\
    import os, forkguard
    password = "hunter2"
    forkguard.mark_hazard()
    os.fork() or os._exit(0)
"""


def run_assuming_efa(sandbox, job):
    sandbox.run(FORKGUARD, "run", "--out", sandbox.out, "--assume", "efa", PYTHON, job)


def test_assumed_and_accepted_findings_are_marked(show, sandbox):
    run_assuming_efa(sandbox, sandbox.write("job.py", MARKED_JOB))
    page = show("report", sandbox.out, "--write-baseline", "known.json", status=0)
    assert page.title() == "forkguard: No new findings"
    assert texts(page, ".finding .tag")[1:] == ["accepted by the baseline", "assumed: profile efa"]
    assert "the hazard is assumed (profile efa)" in texts(page, ".lane")[0]
    assert_readable(page)


def test_a_run_that_proves_nothing_is_a_failure(show, sandbox):
    run_assuming_efa(sandbox, sandbox.write("job.py", "pass"))
    page = show("report", sandbox.out)
    assert page.title() == "forkguard: This run proves nothing"
    assert texts(page, ".error#blindness")[0].startswith("failure No process started MPI")


@pytest.mark.mpi
def test_a_restart_is_a_finding_and_in_the_timeline(show, sandbox):
    job = """\
        import os, sys
        from mpi4py import MPI
        os.execv(sys.executable, [sys.executable, "-c", "from mpi4py import MPI"])
    """
    sandbox.guard(*MPIRUN, PYTHON, sandbox.write("job.py", job), mode="raise", env=HEALTHY_MPI)
    page = show("report", sandbox.out)
    assert "exec-after-mpi-init" in texts(page, ".finding .tags")[0]
    assert texts(page, ".event.restart.error p")[0].endswith("refused) at job.py:3")


@pytest.mark.parametrize("change", ["none", "edit", "link", "pipe", "suffix", "other project"])
def test_context_lines_come_only_from_a_matching_source_file(show, sandbox, change):
    job = sandbox.write("project/job.txt" if change == "suffix" else "project/job.py", MARKED_JOB)
    run_assuming_efa(sandbox, job)
    if change == "edit":
        job.write_text(f"\n{job.read_text()}")
    elif change == "link":
        job.symlink_to(job.rename(sandbox.directory / "private.py"))
    elif change == "pipe":
        job.unlink()
        os.mkfifo(job)
    here = sandbox.write("other/file", "") if change == "other project" else job
    page = show("report", sandbox.out, cwd=here.parent)
    assert texts(page, ".line.blamed code") == ["os.fork() or os._exit(0)"]
    assert ("forkguard.mark_hazard()" in page.content()) == (change == "none")
    assert "hunter2" not in page.content()


def with_hostile_text(value, key=None):
    if isinstance(value, dict):
        return {name: with_hostile_text(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [with_hostile_text(item, key) for item in value]
    is_enum = key in ("type", "event", "kind", "problem", "conditions", "state")
    return f"{HOSTILE}{value}" if isinstance(value, str) and not is_enum else value


@pytest.mark.parametrize(
    "run",
    [
        pytest.param("aborted", marks=pytest.mark.efa),
        pytest.param("stalled", marks=pytest.mark.mpi),
    ],
)
def test_every_text_of_a_record_stays_text(show, sandbox, request, run):
    write(sandbox, with_hostile_text(read(request.getfixturevalue(run))))
    page = show("report", sandbox.out, "--fail-on", "warning", env={"PYTHONIOENCODING": "ascii"})
    assert page.title().startswith("forkguard: 1 ")
    for section in ("#findings", "#timeline", "#stacks", "#forks"):
        assert AS_SHOWN in page.locator(section).text_content()
    assert AS_SHOWN in page.locator("#processes").text_content()
    assert_readable(page)


def test_a_hostile_file_name_and_line_stay_text(show, sandbox):
    job = sandbox.directory / os.fsdecode(b"<script>]]>\"'\x1b[31m\xff.py")
    job.write_text(
        "import os, forkguard\nforkguard.mark_hazard()  # <img src=x>\x1b\n"
        "os.fork() or os._exit(0) or 0 <script>alert(1)<os\n"
    )
    run_assuming_efa(sandbox, job)
    page = show("report", sandbox.out)
    assert texts(page, "figcaption")[0].startswith("<script>]]>\"'\\x1b[31m")
    assert texts(page, ".line.blamed")[0].endswith("<script>alert(1)<os")


@pytest.mark.efa
def test_the_policy_stops_a_script_and_a_picture_that_are_injected(show, sandbox, aborted):
    page = show("report", aborted.out)
    sandbox.write("picture.svg", '<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"/>')
    injected = '<script>document.title = "ran"</script><img src="picture.svg">'
    html = (sandbox.directory / "page.html").read_text().replace("<main>", f"<main>{injected}")
    unguarded = html.replace("Content-Security-Policy", "none")
    for text, gets_through in ((unguarded, True), (html, False)):
        page.goto(sandbox.write("breached.html", text).as_uri())
        assert (page.title() == "ran") == gets_through
        assert bool(page.evaluate("document.images[0].naturalWidth")) == gets_through


def test_a_log_shows_findings_and_quotes(show, sandbox):
    log = sandbox.directory / "<script>.log"
    log.write_bytes((DATA / "logs/efa-abort-mpirun-tagged.log").read_bytes())
    page = show("explain", log, "absent.log", status=2)
    assert texts(page, "h2")[0] == "What ended the job"
    assert "efa-fork-abort" in texts(page, ".tags")[0]
    assert texts(page, ".quotes li")[0].startswith("line ")
    assert "Cannot read absent.log" in texts(page, "p.error")[0]
    assert not page.locator("#timeline").count()
    assert_readable(page)


@pytest.mark.mpi
@pytest.mark.namespaces
def test_a_log_of_a_stall_shows_its_stacks(show, sandbox):
    log = on_two_hosts(sandbox, "node1,node2", JOBS / "stall_mpi.py").stderr
    page = show("explain", sandbox.write("job.log", log))
    assert any("child of rank 1" in heading for heading in texts(page, "#stacks h4"))
    assert "with cache_lock:" in texts(page, ".frames code")


def test_a_log_with_an_unrelated_failure_or_none(show, sandbox):
    traceback = (
        'Traceback (most recent call last):\n  File "<b>.py", line 1, in f\nOSError: <img>\n'
    )
    page = show("explain", sandbox.write("failed.log", traceback), status=0)
    assert "a process raised OSError" in texts(page, ".finding h3")[0]
    assert "OSError: <img>" in texts(page, ".quotes li")[0]
    page = show("explain", sandbox.write("quiet.log", "epoch 1\n"), status=0)
    assert page.title() == "forkguard: Nothing recognised"
