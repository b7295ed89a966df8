"""Stored records of three children: one deadlocked, one moved again, and one used CUDA."""

import shutil

from support import DATA
from support.hung_jobs import lines_of


def test_the_sample_opens_whole(sandbox):
    shutil.copytree(DATA / "samples/records-format-1-threads", sandbox.out)
    report = sandbox.report()
    assert report["notes"] == []
    assert [(f["problem"], f["runtime"], f["count"], lines_of(f)) for f in report["findings"]] == [
        ("fork-deadlock", "lock", 1, [30, 34, 17]),
        ("cuda-after-fork", "CUDA", 1, [29, 34, 25]),
    ]
    assert [len(sandbox.records(kind)) for kind in ("trip", "withdrawn", "end")] == [3, 1, 2]
