"""Which ranks are blamed, tested on constructed dumps and not on real jobs."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DATA, FORKGUARD, stall_of, validate

from forkguard.diagnosis.calls import mismatches, stragglers
from forkguard.diagnosis.calls.launches import Launch
from forkguard.diagnosis.stalls import blame, episodes
from forkguard.diagnosis.stalls.episodes import Episode
from forkguard.diagnosis.stalls.states import History
from forkguard.records.calls import Call, Log, Membership, Pace
from forkguard.records.dumps import Author, Dump, Exit
from forkguard.records.sites import Frame

WORLD, PAIR = 1, 7


def dump(rank, size, waiting=None, calls=4, others=(), log=None):
    groups = ((WORLD, Membership(size, rank, calls)), *others)
    log = Log(**{"calls": (waiting,) if waiting else (), **(log or {}), "groups": groups})
    return Dump(Author("node", rank, rank, size, True, 0.0), 1, waiting=waiting, log=log)


def assign(size, dumps):
    by_rank = {each.author.rank: each for each in dumps}
    return blame.assign(Episode(by_rank, size, "open", 1.0, 0.0, frozenset())).verdict


def faults(verdict):
    return [(fault.ranks, fault.cause) for fault in verdict.faults]


def collectives(*calls):
    """Each call is given by the fields in which it differs from a plain all_reduce."""
    plain = Call("all_reduce", group=WORLD, count=8, type="float32", state="enqueued")
    plain = plain._replace(where=Frame("train.py", 10, "step"))
    return tuple(plain._replace(number=at, **fields) for at, fields in enumerate(calls, 1))


def on_gpu(*logs):
    """Each rank has enqueued these calls, and waits for them inside CUDA."""
    wait, size = Call("CUDA", "gpu"), len(logs)
    dumps = [dump(r, size, wait, len(calls), log={"calls": calls}) for r, calls in enumerate(logs)]
    return assign(size, dumps)


@given(st.lists(st.sampled_from(["waits", "behind", "silent", "passed"]), min_size=1, max_size=40))
def test_those_who_have_not_entered_the_collective_are_missing(parts):
    parts = ["waits", "behind", *parts]
    size, call = len(parts), Call("MPI_Bcast", group=WORLD, number=5)
    dumps = [
        dump(rank, size, call if part == "waits" else None, 4 if part == "behind" else 5)
        for rank, part in enumerate(parts)
        if part != "silent"
    ]
    missing = tuple(rank for rank, part in enumerate(parts) if part in ("behind", "silent"))
    assert assign(size, dumps).missing == missing


@given(st.permutations(range(8)))
def test_chain_of_receives_ends_at_the_rank_that_waits_for_nobody(order):
    *waiters, culprit, idler = order
    dumps = [dump(culprit, 8), dump(idler, 8)]
    for rank, peer in zip(waiters, [*waiters[1:], culprit]):
        dumps.append(dump(rank, 8, Call("MPI_Recv", "message", WORLD, peer=peer)))
    assert assign(8, dumps).missing == (culprit,)


def test_peer_is_a_rank_of_its_communicator():
    receive = Call("MPI_Recv", "message", PAIR, peer=0)
    dumps = [dump(0, 4), dump(1, 4), dump(3, 4, others=[(PAIR, Membership(2, 0, 0))])]
    dumps.append(dump(2, 4, receive, others=[(PAIR, Membership(2, 1, 0))]))
    assert assign(4, dumps).missing == (3,)


def test_nobody_is_blamed_when_everybody_is_there():
    dumps = [dump(r, 3, Call("MPI_Bcast", group=WORLD, number=4)) for r in range(3)]
    assert assign(3, dumps) == on_gpu(*[collectives({}, {})] * 3) == blame.Verdict()


def test_two_ranks_that_differ_are_both_blamed():
    calls = [Call(name, group=WORLD, number=4) for name in ("MPI_Bcast", "MPI_Barrier")]
    blamed = assign(2, [dump(rank, 2, call) for rank, call in enumerate(calls)])
    assert faults(blamed) == [((0,), "different-collective"), ((1,), "different-collective")]


DIFFERENCES = {
    "different-collective": {"name": "broadcast"},
    "different-type": {"type": "int32"},
    "different-count": {"count": 5},
}


@given(st.data(), st.integers(3, 12), st.integers(0, 5), st.sampled_from(sorted(DIFFERENCES)))
def test_minority_at_the_first_divergence_is_blamed_whatever_follows(data, size, agreed, cause):
    odd, later = (data.draw(st.integers(0, size - 1)) for _ in range(2))
    logs = [
        collectives(
            *[{}] * agreed, DIFFERENCES[cause] if r == odd else {}, {"count": 3 + (r == later)}
        )
        for r in range(size)
    ]
    verdict = on_gpu(*logs)
    assert (faults(verdict), verdict.divergence.number) == ([((odd,), cause)], agreed + 1)


def test_same_calls_in_another_order():
    usual, swapped = collectives({}, {"count": 5}), collectives({"count": 5}, {})
    assert faults(on_gpu(usual, usual, swapped)) == [((2,), "different-order")]


def test_rank_that_waits_for_its_own_gpu_and_is_behind_is_the_missing_one():
    ahead, behind = collectives({"state": "done"}, {}), collectives({"state": "done"})
    assert on_gpu(ahead, behind, ahead).missing == (1,)


@given(st.permutations(range(7)), st.integers(2, 6))
def test_cycle_of_messages_is_blamed_and_not_those_who_wait_for_it(order, length):
    ring, rest = order[:length], order[length:]
    peers = {**dict(zip(ring, [*ring[1:], ring[0]])), **dict.fromkeys(rest, ring[0])}
    dumps = [dump(r, 7, Call("MPI_Recv", "receive", WORLD, 1, peer=p)) for r, p in peers.items()]
    verdict = assign(7, dumps)
    assert faults(verdict) == [(tuple(sorted(ring)), "message-cycle")]
    assert [peers[rank] for rank in verdict.cycle] == [*verdict.cycle[1:], verdict.cycle[0]]


def finished(logs):
    size = len(logs)
    members = (((WORLD, Membership(size, r, len(log.calls))),) for r, log in enumerate(logs))
    by_rank = {r: log._replace(groups=own) for r, (log, own) in enumerate(zip(logs, members))}
    return Launch(by_rank, size, frozenset(by_rank))


def test_finished_ranks_whose_types_differ_are_a_mismatch():
    usual, odd = Log(collectives({}, {})), Log(collectives({}, {"type": "int32"}))
    (found,) = mismatches.findings(finished([usual, odd, usual]))
    assert (found.problem, found.ranks, found.where.line) == ("collective-mismatch", (1,), 10)
    assert list(mismatches.findings(finished([usual] * 3))) == []


def test_nonblocking_call_that_changes_places_with_a_blocking_one_is_no_mismatch():
    calls = {"name": "MPI_Iallreduce"}, {"name": "MPI_Barrier"}
    logs = [Log(collectives(*calls)), Log(collectives(*reversed(calls)))]
    assert list(mismatches.findings(finished(logs))) == []


def test_ranks_whose_count_began_apart_are_not_compared():
    early, late = Log(collectives({"count": 1}, {})), Log(collectives({}))
    assert list(mismatches.findings(finished([early, late, early]))) == []


@pytest.mark.parametrize(
    ("late_rank", "elapsed", "expected"),
    [
        (lambda step: 1, 10, ["rank 1 cost the others 30% of"]),
        (lambda step: step % 3, 10, []),
        (lambda step: 1 if step < 3 else None, 10, []),
        (lambda step: 1, 1000, []),
    ],
    ids=["always", "in turns", "seldom", "cheaply"],
)
def test_straggler_is_late_at_most_steps_and_costs_time(late_rank, elapsed, expected):
    def waits(rank):
        return tuple(0.0 if late_rank(step) in (rank, None) else 0.1 for step in range(30))

    launch = finished([Log(pace=Pace(elapsed, 1, waits(rank))) for rank in range(3)])
    texts = [found.advice.why[0] for found in stragglers.findings(launch)]
    assert len(texts) == len(expected)
    assert all(part in text for part, text in zip(expected, texts))


@pytest.mark.parametrize("newest", [True, False])
def test_measured_dump_is_preferred_to_one_from_outside_in_either_order(newest):
    from_outside = dump(1, 2)
    measured = from_outside._replace(activity="idle")
    for dumps in ([measured, from_outside], [from_outside, measured]):
        assert episodes.by_rank(dumps, newest=newest) == {1: measured}


def test_stored_stall_still_opens(sandbox):
    sample = DATA / "samples/records-format-1-stall"
    for path in sample.glob("*.jsonl"):
        for line in path.read_text().splitlines():
            validate(json.loads(line), "record")
    stall = stall_of(sandbox.report(sample)["findings"])
    assert (stall["ranks"], stall["where"]["line"]) == ([1], 30)
    assert stall["missing"][0]["cause"] == "child-blocked"


def test_large_world_in_many_places_fits_a_screen_and_keeps_text_harmless(sandbox):
    sandbox.out.mkdir()
    for rank in range(2000):
        frame = {"file": "/job/\x1b[2J{x}[a|b].py", "line": rank % 50, "function": "step"}
        record = {"time_us": rank * 10**9, "format": 1, "run": "r", "host": f"n{rank}", "pid": 7}
        record |= {"rank": rank, "world_size": 2000, "takes_part": True}
        thread = {"id": 7, "where": frame, "python_stack": [frame] * 80}
        body = {
            "dump": 1,
            "stall": 1,
            "activity": "idle",
            "process": {"pid": 7, "threads": [thread]},
        }
        if rank % 3:
            body["waiting"] = {"name": f"call{rank % 7}", "kind": "collective", "where": frame}
        lines = [{**record, "type": "process"}, {**record, "type": "dump", **body}]
        (sandbox.out / f"n{rank}-7-1.jsonl").write_text(
            "".join(f"{json.dumps(x)}\n" for x in lines)
        )
    text = sandbox.run(FORKGUARD, "report", sandbox.out).stdout
    assert len(text.splitlines()) <= 40
    assert "\\x1b[2J{x}[a|b].py" in text
    assert "\x1b" not in text
    assert stall_of(sandbox.report()["findings"])["ranks"] == list(range(0, 2000, 3))


def test_activity_that_we_do_not_know_is_unmeasured(sandbox):
    sandbox.out.mkdir()
    for path in (DATA / "samples/records-format-1-stall").glob("*.jsonl"):
        (sandbox.out / path.name).write_text(path.read_text().replace('"idle"', '"dancing"'))
    assert stall_of(sandbox.report()["findings"])["ranks"] == [1]


@pytest.mark.parametrize(
    ("size", "dumped", "missing"), [(2, [], (1,)), (4, [], ()), (4, [2], (2,))]
)
def test_rank_that_was_killed_before_its_dump_may_have_waited_too(size, dumped, missing):
    dumps = {0: dump(0, size, Call("MPI_Bcast", group=WORLD, number=5), 5)}
    dumps.update((rank, dump(rank, size)) for rank in dumped)
    stopped = Episode(dumps, size, "stopped", 3.0, 0.0, frozenset())
    assert blame.assign(stopped).verdict.missing == missing


@pytest.mark.parametrize(("outcome", "missing"), [("cleared", ()), ("stopped", (2,))])
def test_failed_exit_explains_a_stopped_stall_and_no_cleared_one(outcome, missing):
    dumps = {0: dump(0, 4, Call("MPI_Bcast", group=WORLD, number=5), 5)}
    history = History(exits={2: Exit(dump(2, 4).author, 1, Log())})
    records = Episode(dumps, 4, outcome, 3.0, 0.0, frozenset())
    assert blame.assign(records, history).verdict.missing == missing


def test_stored_calls_still_open_with_the_lines_of_a_program_that_is_gone(sandbox):
    sample = DATA / "samples/records-format-1-calls"
    for path in sample.iterdir():
        for line in path.read_text().splitlines():
            validate(json.loads(line), "record")
    report = sandbox.report(sample)
    (stall,) = report["findings"]
    assert (stall["ranks"], stall["where"]["line"], report["notes"]) == ([1], 121, [])
    sides = stall["divergence"]["sides"]
    assert [(side["ranks"], side["root"]) for side in sides] == [([0, 2], 0), ([1], 1)]
