"""When the detector announces a stall and when it kills the job, on a fake clock."""

import subprocess

import pytest
from support import REPOSITORY

LIMIT = 60_000  # Times are in milliseconds.
MARGIN = 4_000  # for the ranks to poll, measure themselves and dump


@pytest.fixture
def simulate(build):
    """Return the events of a scenario, each as (time, rank, name)."""
    csrc = REPOSITORY / "csrc"
    sources = csrc / "stalls/detector.c", csrc / "stalls/rules.c"
    program = build("simulated_stall.c", "simulated_stall", f"-iquote{csrc}", *sources)

    def run(**scenario):
        options = {"limit": LIMIT, "ends_at": 30 * LIMIT, **scenario}
        environment = {name: str(value) for name, value in options.items()}
        output = subprocess.check_output([program], env=environment, text=True)
        return [(int(t), int(r), name) for t, r, name in map(str.split, output.splitlines())]

    return run


def times(events, name):
    return [time for time, _, event in events if event == name]


def names(events, rank):
    return [name for _, author, name in events if author == rank and name != "exit"]


def assert_killed_after(events, due):
    (killed,), (exited,) = times(events, "killed"), times(events, "exit")
    assert due <= killed < exited <= due + MARGIN


@pytest.mark.parametrize(
    ("scenario", "limits"),
    [
        ({"activity": "idle"}, 1),
        ({"activity": "computing", "unshared": 1}, 1),
        ({"activity": "spinning"}, 3),
        ({"activity": "idle", "in_init": 1}, 3),
        ({"activity": "computing"}, 10),
        ({"activity": "sleeping"}, 10),
        ({"activity": "idle", "deleted": 1}, 10),
        ({"activity": "transferring", "idle_from": 20 * LIMIT}, 20),
        ({"activity": "computing", "idle_from": 2 * LIMIT}, 2),
    ],
)
def test_job_is_killed_after_the_documented_number_of_limits(simulate, scenario, limits):
    events = simulate(**scenario)
    assert times(events, "began") == [LIMIT]
    assert_killed_after(events, limits * LIMIT)


@pytest.mark.parametrize(
    "scenario",
    [
        {"activity": "transferring"},
        {"activity": "calling", "calls_every": 100},
        {"activity": "idle", "calls_every": LIMIT // 2},
        {"activity": "idle", "kills": 0},
    ],
)
def test_job_is_never_killed(simulate, scenario):
    assert names(simulate(**scenario), 0) == ["began", "waiting"]


def test_wait_shorter_than_the_limit_is_no_stall(simulate):
    assert simulate(arrives_at=LIMIT - 1) == []


def test_slow_rank_is_dumped_once_and_the_stall_clears(simulate):
    events = simulate(activity="computing", arrives_at=9 * LIMIT)
    assert names(events, 0) == ["began", "waiting", "cleared"]
    assert names(events, 1) == ["measuring", "computing"]


@pytest.mark.parametrize("dump_takes", [0, 5_000])
@pytest.mark.parametrize(
    ("activity", "last_dump"),
    [("idle", "idle"), ("spinning", "spinning-overdue"), ("computing", "computing-overdue")],
)
def test_missing_rank_has_dumped_its_final_state_before_the_kill(
    simulate, activity, last_dump, dump_takes
):
    events = simulate(activity=activity, dump_takes=dump_takes)
    assert names(events, 1)[-1] == last_dump
    assert times(events, last_dump) < times(events, "killed")


def test_rank_that_never_finishes_its_dump_delays_the_kill_only_briefly(simulate):
    (killed,) = times(simulate(dump_takes=20 * LIMIT), "killed")
    assert killed < LIMIT + 10_000 + MARGIN


def test_large_job_polls_less_often_and_still_dumps_before_the_kill(simulate):
    events = simulate(world_size=10_000, starts_at=700)
    assert times(events, "idle")[0] < times(events, "killed")[0] < LIMIT + 2 * MARGIN


@pytest.mark.parametrize("suspended_at", [LIMIT // 2, 2 * LIMIT])
def test_time_spent_suspended_does_not_count(simulate, suspended_at):
    pause = {"suspended_at": suspended_at, "resumed_at": suspended_at + 5 * LIMIT}
    assert_killed_after(simulate(activity="spinning", **pause), (3 + 5) * LIMIT - 200)


def test_announcement_left_by_an_earlier_job_is_ignored(simulate):
    assert simulate(stale_announcement=1, arrives_at=LIMIT // 2) == []
    assert_killed_after(simulate(stale_announcement=1), LIMIT)


def test_rank_that_starts_during_a_stall_dumps_for_it(simulate):
    assert names(simulate(in_init=1, starts_at=2 * LIMIT), 1) == ["measuring", "idle"]


def test_without_a_shared_directory_a_rank_dumps_at_doubling_intervals(simulate):
    events = simulate(unshared=1, kills=0, activity="computing", arrives_at=5 * LIMIT)
    assert names(events, 1) == ["computing"] * 3 + ["resumed"]
    assert [time // LIMIT for time in times(events, "computing")] == [1, 2, 4]


def test_job_whose_every_step_is_long_dumps_only_a_few_times(simulate):
    events = simulate(unshared=1, kills=0, activity="computing", calls_every=LIMIT * 3 // 2)
    assert len(times(events, "computing")) == 8


def test_library_warnings_count_as_a_wait_while_they_continue(simulate):
    assert_killed_after(simulate(warns_every=LIMIT // 4), LIMIT)
    assert simulate(warns_every=LIMIT // 4, arrives_at=LIMIT * 7 // 8) == []
