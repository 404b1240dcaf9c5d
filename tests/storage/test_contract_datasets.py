"""What every store promises of a dataset: the batches of a local disk, safe commits, and clear refusals."""

import itertools
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

import streamfmt as sf
from streamfmt.errors import AccessError, NotFoundError
from streamfmt.writing.prune import prune
from testbed.proxy import Fault, Proxy, first
from testbed.servers import BUCKET, SECRET, Place
from tests.support.clouds import TOKEN, WRONG_TOKEN, AzureServer, places, through
from tests.support.folders import beside, files, run, store_of, write, writer_at
from tests.support.loading import lists

CLOUDS = ["s3", "gcs", "azure"]
WRITABLE = ["local", *CLOUDS]
SECRETS = [SECRET, "streamfmt-wrong-secret", TOKEN, WRONG_TOKEN, *map(AzureServer.key, (TOKEN, WRONG_TOKEN))]


def dataset(place, **options):
    return sf.StreamingDataset(place.url, storage_options=place.options, **options)


def write_and_append(place):
    return write(write(place, range(60), chunk_size=16), range(60, 100), "append", chunk_size=16)


def refusal(kind, act):
    """Return the message of the error that `act` raises at the first try, having checked it for secrets."""
    with pytest.raises(kind) as caught:
        act()
    printed = "".join(traceback.format_exception(caught.value))
    assert [secret for secret in SECRETS if secret in printed] == []
    return str(caught.value)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("kind", [*WRITABLE, "http", "hub"])
def test_workers_and_a_resume_give_the_batches_of_a_local_disk(kind, method, request, tmp_path):
    wanted = lists(sf.StreamingDataLoader(dataset(write_and_append(Place(str(tmp_path)))), 8, shuffle=True))
    written, place = places(kind, request)
    write_and_append(written)
    workers = 1 if method == "spawn" else 2  # each one imports torch
    loader = sf.StreamingDataLoader(
        dataset(place), 8, shuffle=True, num_workers=workers, multiprocessing_context=method
    )
    head = lists(itertools.islice(loader, 5))
    resumed = sf.StreamingDataLoader(dataset(place, cache_dir=tmp_path / "other"), 8, shuffle=True)
    resumed.load_state_dict(loader.state_dict())
    assert head + lists(resumed) == wanted


@pytest.mark.parametrize("kind", WRITABLE)
def test_two_racing_appends_both_land_once(kind, request):
    place, barrier = write(places(kind, request)[0], [0, 1]), threading.Barrier(2)

    def append(number):
        # Options that differ give each writer a connection of its own, as on two machines.
        own = Place(place.url, {**(place.options or {}), "listings_expiry_time": number})
        with writer_at(own, "append") as writer:
            writer.write(number)
            barrier.wait()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(append, [2, 3]))
    assert list(dataset(place)) in ([0, 1, 2, 3], [0, 1, 3, 2])


@pytest.mark.parametrize("kind", CLOUDS)
def test_a_create_that_is_overtaken_after_its_look_loses(kind, request):
    place, _ = places(kind, request)

    def overtake(sent):
        if sent.method in ("PUT", "POST"):
            store_of(place).write("versions/1", b"theirs")

    with Proxy(place.endpoint) as proxy:
        proxy.fault = overtake
        assert not store_of(through(proxy, place)).create("versions/1", b"ours")
    assert store_of(place).read("versions/1") == b"theirs"


@pytest.mark.parametrize("fault", [Fault.LOSE_REPLY, Fault.FAIL_AFTER])
@pytest.mark.parametrize("kind", CLOUDS)
def test_a_commit_whose_reply_is_lost_lands_once(kind, fault, request):
    place, faults = write(places(kind, request)[0], [0, 1]), [fault]

    def spoil(sent):
        conditional = "if-none-match" in sent.headers or "ifGenerationMatch" in sent.path
        return faults.pop() if conditional and faults else None

    with Proxy(place.endpoint) as proxy:
        proxy.fault = spoil
        write(through(proxy, place), [2, 3], "append")
    assert not faults
    assert list(dataset(place)) == [0, 1, 2, 3]


def test_a_commit_that_is_told_of_a_collision_with_itself_lands_once(tmp_path, monkeypatch):
    place = write(Place(str(tmp_path)), [0, 1])
    store = type(store_of(place))
    create, answers = store.create, iter([False])
    monkeypatch.setattr(store, "create", lambda *arguments: create(*arguments) and next(answers, True))
    assert list(dataset(write(place, [2, 3], "append"))) == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", WRITABLE)
def test_merge_prune_export_and_convert(kind, request):
    place, _ = places(kind, request)
    parts = [write(beside(place, start), [{"n": start}, {"n": start + 1}]).url for start in (0, 2)]
    write(place, [{"n": -1}])
    sf.merge(parts, place.url, mode="overwrite", storage_options=place.options)
    assert prune(store_of(place), 3600, keep_versions=1).deleted == []
    assert prune(store_of(place), -60, keep_versions=1).dropped_versions == [1]
    assert len(files(place, "chunks")) == 2
    raw, again = beside(place, "raw"), beside(place, "again")
    run("export", place, f"{raw.url}/all.jsonl")
    assert files(raw) == ["all.jsonl"]
    run("convert", raw, again.url, "--workers=0")
    assert list(dataset(place)) == list(dataset(again)) == [{"n": n} for n in range(4)]


@pytest.mark.parametrize("fault", [Fault.UNAVAILABLE, Fault.DOWN, Fault.CUT])
@pytest.mark.parametrize("kind", [*CLOUDS, "http", "hub"])
def test_a_failure_that_passes_is_tried_again_by_our_policy(kind, fault, request):
    written, place = places(kind, request)
    store_of(written).write("a", b"0123456789")
    with Proxy(place.endpoint) as proxy:
        store = store_of(through(proxy, place))
        proxy.fault = first(3, fault)
        assert store.read("a", 2, 8) == b"234567"
    assert store.retries >= 1


@pytest.mark.parametrize("kind", CLOUDS)
def test_a_write_a_listing_and_a_delete_outlast_a_503_and_stop_at_a_403(kind, request):
    _, place = places(kind, request)
    with Proxy(place.endpoint) as proxy:
        store = store_of(through(proxy, place))
        for act in (lambda: store.write("a", b"data"), store.list, lambda: store.delete("a")):
            proxy.fault = lambda sent: Fault.FORBIDDEN
            assert "access was refused" in refusal(AccessError, act)
            proxy.fault = first(1, Fault.UNAVAILABLE)
            act()
        assert (store.retries, store.list()) == (3, [])


@pytest.mark.parametrize("kind", [*CLOUDS, "hub"])
def test_a_wrong_key_is_refused_at_once(kind, request):
    server, (written, place) = request.getfixturevalue(f"{kind}_server"), places(kind, request)
    if not getattr(server, "checks_keys", True):
        pytest.skip("needs minio on the PATH: moto accepts any key")
    write(written, [0])
    with Proxy(place.endpoint) as proxy:
        wrong = through(proxy, Place(place.url, server.wrong_options, place.endpoint))
        for act in (lambda: dataset(wrong), lambda: write(wrong, [1], "append")):
            said = refusal(AccessError, act)
            assert place.url in said and "access was refused" in said
        assert proxy.requests <= 6


@pytest.mark.parametrize(
    ("kind", "holder"), [("s3", "bucket"), ("gcs", "bucket"), ("azure", "container"), ("hub", "repository")]
)
def test_a_missing_bucket_is_told_from_a_missing_dataset(kind, holder, request):
    _, place = places(kind, request)
    assert f"There is no dataset at {place.url}" in refusal(NotFoundError, lambda: dataset(place))
    absent = Place(place.url.replace(BUCKET, "absent").replace("team/", "absent/"), place.options)
    for act in (lambda: dataset(absent), lambda: write(absent, [1])):
        said = refusal(NotFoundError, act)
        assert absent.url in said and f"the {holder} does not exist" in said


@pytest.mark.parametrize("kind", [*CLOUDS, "http", "hub"])
def test_a_forbidden_object_is_refused_at_once(kind, request):
    written, place = places(kind, request)
    store_of(written).write("chunks/a", b"0123456789")
    with Proxy(place.endpoint) as proxy:
        store = store_of(through(proxy, place))
        proxy.fault = lambda sent: Fault.FORBIDDEN if "chunks" in sent.path else None
        for act in (lambda: store.read("chunks/a"), lambda: store.read("chunks/a", 2, 8)):
            assert f"{store.url}/chunks/a: access was refused" in refusal(AccessError, act)
    assert store.retries == 0
