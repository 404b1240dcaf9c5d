"""A short run of the soak, and its audit."""

import json

import pytest

from testbed import soak, soak_reader
from testbed.remote import Remote
from testbed.servers import Place


def test_killed_readers_lose_repeat_and_spoil_no_sample(s3_server, tmp_path):
    report = soak.soak(s3_server, tmp_path, seconds=4, kills=3, scale=0.2)
    assert report.violations == []
    assert report.kills.total() == 3
    assert report.samples and report.most_disk


@pytest.mark.parametrize("fault", [None, "lost", "repeated", "wrong"])
def test_the_audit_finds_each_kind_of_violation(tmp_path, fault):
    sources = [Remote.write(Place(str(tmp_path / str(n))), 200, 10, 50, first=200 * n) for n in range(3)]
    job = soak_reader.Job(sources, {}, tmp_path, 0)
    for rank in range(soak_reader.RANKS):
        records = [soak_reader.Record(batch["id"].tolist(), [], {}) for batch in job.loader(rank)]
        last = {"lost": [], "repeated": [records[1]] * 2, "wrong": [records[1]._replace(wrong=[7])]}
        records[1:2] = last.get(fault, records[1:2])
        job.log(rank).write_text("".join(f"{json.dumps(record)}\n" for record in records))
    assert len(list(soak.audit(job, soak.Report()))) == (soak_reader.RANKS if fault else 0)
