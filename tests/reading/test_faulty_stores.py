"""Reading from a store that spoils requests, goes down, or refuses."""

import json
import subprocess
import sys
import threading
import traceback

import pytest

import streamfmt as sf
from streamfmt.errors import AccessError, CorruptDataError, NotFoundError, StorageError
from testbed.proxy import SPOILERS, Fault, Proxy
from testbed.remote import Remote
from testbed.servers import SECRET, Place, S3Server
from tests.support.loading import wait_until

# An outage that outlasts the test, so that whatever waits for it hits the test's time limit.
FOR_EVER = 3600


@pytest.fixture(scope="module")
def remote(s3_server):
    return Remote.write(s3_server.place(), 400)


def spoil_each_kind(proxy):
    """Spoil every other request, until each kind of fault has had its turn."""
    faults = iter([*SPOILERS, Fault.STALL_BODY, Fault.DOWN])
    proxy.fault = lambda request: next(faults, None) if request.number % 2 else None


def downloading():
    return [thread for thread in threading.enumerate() if thread.name == "streamfmt-download"]


@pytest.mark.parametrize("workers", [0, 2])
def test_spoiled_requests_are_retried_and_nothing_bad_is_cached(remote, proxy, workers):
    dataset = remote.open(proxy, retry_seconds=8)
    spoil_each_kind(proxy)
    loader = sf.StreamingDataLoader(dataset, 16, shuffle=True, shuffle_blocks=8, num_workers=workers)
    remote.assert_epoch(loader)
    assert {request.fault for request in proxy.log} >= set(SPOILERS)
    assert loader.stats()["retries"] >= 5
    again = remote.open(proxy)
    proxy.reset()
    assert remote.checked(again) == list(remote.ids)
    assert proxy.requests == 0


def test_an_index_and_byte_ranges_survive_spoiled_requests(remote, proxy):
    spoil_each_kind(proxy)
    dataset = remote.open(proxy, max_cache_size=0, retry_seconds=8)
    assert remote.checked(dataset[index] for index in range(0, 400, 50)) == list(range(0, 400, 50))
    assert {request.fault for request in proxy.log} >= set(SPOILERS)


def test_a_dataset_is_read_over_plain_http(http_server):
    remote = Remote.write(Place(str(http_server.root / "set")), 200)
    with Proxy(http_server.url) as proxy:
        spoil_each_kind(proxy)
        dataset = sf.StreamingDataset(f"{proxy.endpoint}/set", retry_seconds=8)
        assert remote.checked([dataset[-1]]) == [199]
        remote.assert_epoch(sf.StreamingDataLoader(dataset, 16, shuffle=True, num_workers=2))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_outage_is_an_error_that_is_never_skipped_and_the_state_resumes(remote, proxy, workers):
    options = {"batch_size": 10, "shuffle": True, "shuffle_blocks": 2, "on_error": "skip"}
    dataset = remote.open(proxy, retry_seconds=1).map(dict)
    loader = sf.StreamingDataLoader(dataset, num_workers=workers, **options)
    proxy.reset()
    proxy.fault = lambda request: Fault.DOWN if request.number >= 12 else None
    before = []
    with pytest.raises(StorageError, match="retry_seconds") as caught:
        for batch in loader:
            before += remote.read([batch])
    assert remote.url in str(caught.value)
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    assert before and loader.stats()["skipped"] == 0

    proxy.fault = None
    resumed = sf.StreamingDataLoader(remote.open(proxy), **options)
    unbroken = remote.read(resumed)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert before + remote.read(resumed) == unbroken


def test_a_short_outage_is_ridden_out(remote, proxy):
    loader = sf.StreamingDataLoader(remote.open(proxy), 16, shuffle=True, shuffle_blocks=4)
    proxy.reset()
    proxy.fault = lambda request: Fault.UNAVAILABLE if 6 <= request.number < 16 else None
    remote.assert_epoch(loader)
    assert loader.stats()["retries"] >= 10


def test_a_missing_bucket_index_or_chunk_fails_at_once_and_is_named(s3, s3_server):
    for url in ("s3://no-such-bucket/set", s3.url):
        with pytest.raises(NotFoundError, match=url):
            sf.StreamingDataset(url, storage_options=s3.options, retry_seconds=FOR_EVER)
    dataset = Remote.write(s3, 20).open(s3, retry_seconds=FOR_EVER)
    bucket, key = chunk_of(s3_server, s3.url)
    s3_server.client().delete_object(Bucket=bucket, Key=key)
    with pytest.raises(NotFoundError, match=f"{key} is missing"):
        next(iter(sf.StreamingDataLoader(dataset, num_workers=1, on_error="skip")))


def test_a_wrong_key_fails_at_once_and_is_not_shown(remote, s3_server):
    if not s3_server.checks_keys:
        pytest.skip("this S3 server takes any key")
    options = {**s3_server.options, "secret": "a-wrong-secret"}
    with pytest.raises(AccessError, match=remote.url) as caught:
        sf.StreamingDataset(remote.url, storage_options=options, retry_seconds=FOR_EVER)
    assert "a-wrong-secret" not in "".join(traceback.format_exception(caught.value))


def chunk_of(server, url):
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    [file] = server.client().list_objects_v2(Bucket=bucket, Prefix=f"{prefix}/chunks/")["Contents"]
    return bucket, file["Key"]


@pytest.mark.parametrize("damage", ["header", "value", "cut"])
def test_a_damaged_object_is_named_never_skipped_and_not_cached(s3, s3_server, damage):
    remote, client = Remote.write(s3, 20), s3_server.client()
    bucket, key = chunk_of(s3_server, s3.url)
    whole = client.get_object(Bucket=bucket, Key=key)["Body"].read()
    damaged = bytearray(whole[:-1] if damage == "cut" else whole)
    damaged[8 if damage == "header" else -5] ^= 1
    client.put_object(Bucket=bucket, Key=key, Body=damaged)
    with pytest.raises(CorruptDataError, match=key):
        list(sf.StreamingDataLoader(remote.open(s3), on_error="skip"))
    with pytest.raises(CorruptDataError, match=key):
        remote.open(s3, max_cache_size=0)[19]
    client.put_object(Bucket=bucket, Key=key, Body=whole)
    remote.assert_epoch(sf.StreamingDataLoader(remote.open(s3)))


def test_states_and_reprs_hold_no_credentials(remote, s3_server, http_server):
    Remote.write(Place(str(http_server.root / "set")), 20)
    web = sf.StreamingDataset(f"{http_server.url.replace('://', '://me:hunter2@')}/set?token=hunter2")
    mixture = sf.CombinedStreamingDataset([remote.open(s3_server), web])
    loader = sf.StreamingDataLoader(mixture, 8)
    next(iter(loader))
    with pytest.raises(ZeroDivisionError, match="Sample 0") as caught:
        web.map(lambda sample: 1 / 0)[0]
    shown = repr([web, web[:5], mixture, loader, loader.state_dict(), loader.stats(), caught.value])
    assert not [secret for secret in (SECRET, s3_server.options["key"], "hunter2") if secret in shown]


def test_each_source_of_a_mixture_talks_only_to_its_own_endpoint(remote, proxy, tmp_path):
    with (
        S3Server(tmp_path, "other-key", "other-secret") as server,
        Proxy(server.endpoint, server.options) as own,
    ):
        other = Remote.write(server.place(), 100, first=400)
        mixture = sf.CombinedStreamingDataset([remote.open(proxy), other.open(own)])
        assert sorted(remote.read(sf.StreamingDataLoader(mixture, 16, True, num_workers=2))) == list(
            range(500)
        )
    for log, source, key in ((proxy.log, remote, proxy.options["key"]), (own.log, other, "other-key")):
        assert len(log) > 5
        assert all(source.url.removeprefix("s3:/") in request.path for request in log)
        assert all(f"Credential={key}/" in request.headers["authorization"] for request in log)


@pytest.mark.parametrize("fault", [Fault.DOWN, Fault.STALL])
def test_leaving_a_loop_during_an_outage_ends_its_downloads(remote, proxy, fault):
    loader = sf.StreamingDataLoader(remote.open(proxy, retry_seconds=FOR_EVER), 10)
    proxy.reset()
    proxy.fault = lambda request: (
        fault if request.headers["range"] and request.path != proxy.log[0].path else None
    )
    for _ in loader:
        wait_until(lambda: any(request.fault for request in proxy.log))
        break
    wait_until(lambda: not downloading())


EXITS_IN_AN_OUTAGE = """
import json, sys, streamfmt as sf
dataset = sf.StreamingDataset(sys.argv[1], storage_options=json.loads(sys.argv[2]), retry_seconds=3600)
dataset[0]
passes = [iter(sf.StreamingDataLoader(dataset, 5, num_workers=workers)) for workers in (2, 0)]
print("ready", flush=True)
input()
print([len(next(batches)["id"]) for batches in passes], flush=True)
input()
"""


def test_a_process_exits_during_an_outage(remote, proxy):
    command = [sys.executable, "-c", EXITS_IN_AN_OUTAGE, remote.url, json.dumps(proxy.options)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            proxy.fault = lambda request: Fault.DOWN
            print(file=process.stdin, flush=True)
            assert process.stdout.readline() == "[5, 5]\n"
            wait_until(lambda: any(request.fault for request in proxy.log))
            # The workers have the same output, so its end is theirs too.
            process.communicate("\n", timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0
