"""When the detector announces a stall and when it kills the job, on a fake clock."""

import subprocess

import pytest
from support import REPOSITORY

LIMIT = 60_000  # Times are in milliseconds.
MARGIN = 6_000  # for the ranks to poll, measure themselves and vote


@pytest.fixture
def simulate(build):
    """Return the events of a scenario, each as (time, rank, name)."""
    csrc = REPOSITORY / "csrc"
    sources = [csrc / f"stalls/{name}.c" for name in ("detector", "rules", "kill_rule")]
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
        ({"activity": "spinning"}, 10),
        ({"activity": "computing"}, 10),
        ({"activity": "sleeping"}, 10),
        ({"waiters_activity": "computing"}, 10),
        ({"unshared": 1}, 10),
        ({"frozen_from": 0}, 10),
        ({"elements": 2**31}, 10),
        # The work has to lie a whole limit back.
        ({"activity": "computing", "idle_from": 2 * LIMIT + 2000}, 3),
        ({"activity": "transferring", "idle_from": 20 * LIMIT + 2000}, 21),
        ({"waiters_activity": "transferring", "idle_from": 20 * LIMIT + 2000}, 21),
        ({"gpu_calls_of_0": 8}, 1),
    ],
)
def test_job_is_killed_after_the_documented_number_of_limits(simulate, scenario, limits):
    events = simulate(**scenario)
    assert times(events, "began") == [LIMIT]
    assert_killed_after(events, limits * LIMIT)


@pytest.mark.parametrize("calls", [8, 7])
def test_rank_inside_cuda_may_be_working_unless_it_is_ahead(simulate, calls):
    assert_killed_after(simulate(gpu_calls_of_0=8, gpu_calls_of_1=calls), 10 * LIMIT)


@pytest.mark.parametrize(
    "scenario",
    [
        {"activity": "transferring"},
        {"waiters_activity": "transferring"},
        {"calls_every": 100},
        {"calls_every": LIMIT // 2},
        {"kills": 0},
    ],
)
def test_job_is_never_killed(simulate, scenario):
    assert names(simulate(**scenario), 0) == ["began", "waiting"]


def test_job_in_which_nobody_waits_is_reported_once_and_goes_on(simulate):
    events = simulate(nobody_waits=1)
    assert names(events, 0) == names(events, 1) == ["no-progress"]
    assert all(LIMIT <= time < LIMIT + 2000 for time in times(events, "no-progress"))


def test_idle_rank_withdraws_its_dump_when_it_moves_again(simulate):
    assert names(simulate(nobody_waits=1, arrives_at=2 * LIMIT), 0) == ["no-progress", "progress"]


def test_wait_for_a_deadlocked_child_ends_the_job(simulate):
    assert_killed_after(simulate(nobody_waits=1, deadlocked_child=1), LIMIT)


def test_expected_wait_lifts_the_limit_on_every_rank(simulate):
    assert simulate(expects_until=20 * LIMIT, arrives_at=20 * LIMIT) == []
    (began,) = times(simulate(expects_until=20 * LIMIT), "began")
    assert 20.7 * LIMIT < began <= 21 * LIMIT + MARGIN


def test_wait_shorter_than_the_limit_is_no_stall(simulate):
    assert simulate(arrives_at=LIMIT - 1) == []


def test_rank_that_makes_progress_reads_no_file_of_its_own_accord(simulate):
    events = simulate(arrives_at=0, prints_reads=1)
    assert max(times(events, "read")) < 1000


def test_slow_rank_is_dumped_once_and_the_stall_clears(simulate):
    events = simulate(activity="computing", arrives_at=9 * LIMIT)
    assert names(events, 0) == ["began", "waiting", "cleared"]
    assert names(events, 1) == ["computing"]


@pytest.mark.parametrize(
    ("activity", "last_dump"),
    [("idle", "idle"), ("spinning", "spinning-overdue"), ("computing", "computing-overdue")],
)
def test_missing_rank_has_dumped_its_final_state_before_the_kill(simulate, activity, last_dump):
    events = simulate(activity=activity)
    assert names(events, 1)[-1] == last_dump
    assert times(events, last_dump) < times(events, "killed")


@pytest.mark.parametrize(("takes", "delay"), [(8_000, 8_000), (20 * LIMIT, 15_000)])
def test_kill_waits_for_the_reporter_but_not_for_long(simulate, takes, delay):
    events = simulate(reporter_takes=takes)
    assert times(events, "reporter-stall") == [LIMIT]
    assert_killed_after(events, LIMIT + delay)


def test_large_job_polls_less_often_and_still_dumps_before_the_kill(simulate):
    events = simulate(world_size=10_000, starts_at=700)
    assert times(events, "idle")[0] < times(events, "killed")[0] < LIMIT + 2 * MARGIN


@pytest.mark.parametrize("suspended_at", [LIMIT // 2, 2 * LIMIT])
def test_time_spent_suspended_does_not_count(simulate, suspended_at):
    pause = {"suspended_at": suspended_at, "resumed_at": suspended_at + 5 * LIMIT}
    assert_killed_after(simulate(activity="spinning", **pause), (10 + 5) * LIMIT - 200)


def test_announcement_left_by_an_earlier_job_is_ignored(simulate):
    assert simulate(stale_announcement=1, arrives_at=LIMIT // 2) == []
    assert_killed_after(simulate(stale_announcement=1), LIMIT)


def test_rank_that_starts_during_a_stall_dumps_for_it(simulate):
    assert names(simulate(starts_at=2 * LIMIT), 1)[-1] == "idle"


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
