"""`optimize` on a real Ray cluster of two nodes, on loopback."""

import importlib.util
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from streamfmt.errors import MissingExtraError, OptionError, WorkerError
from streamfmt.storage.store import Store
from tests.support.optimizing import Calls, journal_files, layout, read, run, square, uneven, wait_for
from tests.support.ray_cluster import ray_cluster

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")

SMALL = {"chunk_bytes": "64KiB", "block_bytes": "16KiB"}


@pytest.fixture(scope="module")
def cluster(s3_server):
    """A head and one more node, which reach nothing but each other and the S3 server."""
    with ray_cluster([1, 1]) as cluster:
        yield cluster


@pytest.fixture
def ray(cluster):
    import ray

    if not ray.is_initialized():
        ray.init(cluster.address, _node_ip_address="127.0.0.1")
    return ray


def on_ray(fn, inputs, place, **options):
    return run(fn, inputs, place, None, executor="ray", **options)


def test_it_connects_to_the_running_cluster_and_lets_go(cluster, tmp_path):
    import ray

    ray.shutdown()
    on_ray(square, range(3), tmp_path)
    assert read(tmp_path) == list(map(square, range(3)))
    assert not ray.is_initialized()


def test_the_result_is_the_same_and_the_workers_write_the_chunks(ray, place, tmp_path, monkeypatch):
    run(uneven, range(1000), tmp_path / "alone", **SMALL)
    written, write = [], Store.write
    monkeypatch.setattr(
        Store, "write", lambda self, name, data: written.append(name) or write(self, name, data)
    )
    draft = Store.draft
    monkeypatch.setattr(Store, "draft", lambda self, folder: written.append(folder) or draft(self, folder))
    assert on_ray(uneven, range(1000), place, **SMALL).samples == 1500
    assert layout(place) == layout(tmp_path / "alone")
    assert read(place) == read(tmp_path / "alone")
    assert {name.partition("/")[0] for name in written} == {"runs", "tables", "index.json"}
    assert ray.is_initialized()


def test_an_error_keeps_its_type_and_the_run_resumes_without_ray(ray, tmp_path):
    with pytest.raises(ZeroDivisionError, match=r"input 60 \(60\)"):
        on_ray(lambda n: n // (n != 60), range(100), tmp_path)
    seen = []
    run(lambda n: seen.append(n) or n, range(100), tmp_path, resume=True)
    assert (seen[0], read(tmp_path)) == (60, list(range(100)))


def test_an_input_that_kills_every_worker_is_an_error(ray, tmp_path, monkeypatch):
    monkeypatch.setattr("streamfmt.writing.optimize.ray_executor._RETRIES", 1)
    with pytest.raises(WorkerError, match=r"died while on input 0 \(3\)"):
        on_ray(os._exit, [3], tmp_path)


def test_storage_that_the_workers_do_not_share_is_an_error(ray, tmp_path):
    def hide_the_folder(n):
        (tmp_path / "data").rename(tmp_path / "elsewhere")
        return n

    with pytest.raises(OptionError, match="storage that every worker shares"):
        on_ray(hide_the_folder, [1], tmp_path / "data")


def test_the_work_of_a_lost_node_runs_again(ray, cluster, s3, tmp_path):
    (doomed,) = cluster.worker_nodes
    doomed_id, on_doomed, everywhere = doomed.node_id, Calls(tmp_path / "doomed"), Calls(tmp_path / "all")

    def image(n):
        return np.full(3 << 20, n, np.uint8)  # too large to come back to the driver

    def fn(n):
        import ray

        everywhere.note(n)
        if ray.get_runtime_context().get_node_id() == doomed_id:
            on_doomed.note(n)
            wait_for(lambda: len(on_doomed.inputs) < 3)
        else:
            wait_for(lambda: len(on_doomed.inputs) >= 3 or n < 2)
        return image(n)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(on_ray, fn, range(12), s3)
        wait_for(lambda: len(on_doomed.inputs) == 3 or running.done())
        cluster.remove_node(doomed, allow_graceful=False)
        assert running.result().samples == 12
    # Both the input that it was at and those whose rows it held.
    assert [everywhere.inputs.count(n) for n in on_doomed.inputs] == [2, 2, 2]
    run(image, range(12), tmp_path / "alone")
    assert layout(s3) == layout(tmp_path / "alone")
    assert [(a.min(), a.max()) for a in read(s3)] == [(n, n) for n in range(12)]
    assert journal_files(s3) == []


def test_without_a_cluster_the_error_says_what_to_do(cluster, tmp_path, monkeypatch):
    def refuse(address):
        raise ConnectionError("Could not find any running Ray instance.")

    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", refuse)
    with pytest.raises(WorkerError, match="RAY_ADDRESS"):
        on_ray(square, [1], tmp_path)


def test_without_ray_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(MissingExtraError, match=r'pip install "\.\[ray\]"'):
        on_ray(square, [1], tmp_path)
