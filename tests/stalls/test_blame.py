"""Which ranks are blamed, tested on constructed dumps and not on real jobs."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DATA, FORKGUARD, stall_of, validate

from forkguard.diagnosis.stalls import blame, episodes
from forkguard.diagnosis.stalls.episodes import Episode
from forkguard.records.dumps import Author, Call, Dump, Membership

WORLD, PAIR = 1, 7


def dump(rank, size, waiting=None, calls=4, others=()):
    groups = ((WORLD, Membership(size, rank, calls)), *others)
    return Dump(Author("node", rank, rank, size, True, 0.0), 1, waiting=waiting, groups=groups)


def assign(size, dumps):
    by_rank = {each.author.rank: each for each in dumps}
    return blame.assign(Episode(by_rank, size, "open", 1.0, 0.0, frozenset()))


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
    blamed = assign(3, [dump(r, 3, Call("MPI_Bcast", group=WORLD, number=4)) for r in range(3)])
    assert (blamed.missing, blamed.mismatched) == ((), ())


def test_two_ranks_that_differ_are_both_blamed():
    calls = [Call(name, group=WORLD, number=4) for name in ("MPI_Bcast", "MPI_Barrier")]
    blamed = assign(2, [dump(rank, 2, call) for rank, call in enumerate(calls)])
    assert [entry.ranks for entry in blamed.mismatched] == [(0,), (1,)]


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
