"""How workers start, what they know, and that nothing of them is left."""

import gc
import itertools
import multiprocessing.util
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import streamfmt as sf
from streamfmt.errors import StallError, WorkerError
from streamfmt.processes import lifetime, messages
from tests.support.loading import flat, lists, numbers, running, store, wait_until

set_by_init = {}


def pids(loader, steps):
    """Return the processes that made the first batches of a loader made by `telling`."""
    return set(itertools.islice(loader, steps))


def telling(folder, **options):
    """Return a loader whose batches are the ids of the processes that made them."""
    return sf.StreamingDataLoader(numbers(folder, 400), 2, collate_fn=lambda _: os.getpid(), **options)


def fails_at(number, failure):
    """Return a transform that calls `failure` on one number."""
    return lambda sample: failure() if sample == number else sample


def held():
    """Return this process's children, streamfmt threads, and a number for each descriptor."""
    process = psutil.Process()
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("streamfmt")]
    return {*process.children(), *threads, *range(process.num_fds())}


def test_every_start_method_gives_the_same_three_orders(s3):
    dataset = store(s3.url, range(120), s3.options, chunk_size=8)
    assert dataset[0] == 0
    alone = sf.StreamingDataLoader(dataset, 8, shuffle=True)
    wanted = [lists(alone) for _ in range(3)]
    assert len(set(map(str, wanted))) == 3
    for method, persistent in itertools.product(["fork", "spawn", "forkserver"], [False, True]):
        cache = f"{os.environ['STREAMFMT_CACHE_DIR']}/{method}-{persistent}"
        dataset = sf.StreamingDataset(s3.url, storage_options=s3.options, cache_dir=cache)
        assert dataset[0] == 0
        loader = sf.StreamingDataLoader(
            dataset.map(lambda number: number),
            8,
            shuffle=True,
            num_workers=2 if method == "fork" else 1,
            persistent_workers=persistent,
            multiprocessing_context=multiprocessing.get_context(method) if persistent else method,
        )
        assert [lists(loader) for _ in range(3)] == wanted, (method, persistent)


class Init:
    def __init__(self, context):
        self.calls = context.Value("i", 0)

    def __call__(self, number):
        set_by_init["number"] = number
        with self.calls.get_lock():
            self.calls.value += 1


def describe_worker(_):
    info = torch.utils.data.get_worker_info()
    return set_by_init["number"], info.id, info.num_workers, len(info.dataset), info.seed


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_worker_init_fn_runs_once_in_each_worker_and_torch_knows_the_worker(tmp_path, method):
    init = Init(multiprocessing.get_context(method))
    loader = sf.StreamingDataLoader(
        numbers(tmp_path, 2),
        1,
        num_workers=2,
        persistent_workers=True,
        worker_init_fn=init,
        collate_fn=describe_worker,
        multiprocessing_context=method,
    )
    first, second = list(loader), list(loader)
    assert first == second
    assert [told[:4] for told in first] == [(0, 0, 2, 2), (1, 1, 2, 2)]
    assert first[0][4] != first[1][4]
    assert (init.calls.value, set_by_init, torch.utils.data.get_worker_info()) == (2, {}, None)


def test_persistent_workers_serve_every_pass_until_they_are_closed(tmp_path):
    loader = telling(tmp_path, num_workers=2, persistent_workers=True)
    kept = iter(loader)
    workers = pids(kept, 3)
    assert len(workers) == 2
    for steps in (200, 2, 200, 7):
        assert pids(loader, steps) == workers
    loader.close()
    assert not running(workers)
    later = pids(loader, 200)
    assert len(running(later)) == 2
    del loader, kept
    assert not running(later)


def test_other_workers_end_with_the_last_batch_or_when_the_next_pass_begins(tmp_path):
    loader = telling(tmp_path, num_workers=2)
    left, whole = iter(loader), iter(loader)
    first = pids(left, 3)
    assert len(running(first)) == 2
    second = pids(whole, len(loader))
    assert not running(first | second)


def test_persistent_workers_follow_a_new_transform(tmp_path):
    dataset = numbers(tmp_path, 8)
    loader = sf.StreamingDataLoader(dataset, 4, num_workers=1, persistent_workers=True)
    assert flat(loader) == list(range(8))
    dataset.transform = lambda number: -number
    assert flat(loader) == list(range(0, -8, -1))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_leaving_a_loop_early_leaves_no_process_thread_or_descriptor(tmp_path, options):
    dataset = numbers(tmp_path, 400).map(lambda number: torch.full((20_000,), number))
    gc.collect()
    before = held()
    loader = sf.StreamingDataLoader(dataset, 4, **options)
    for steps in (1, 2, 30):
        assert len(list(itertools.islice(loader, steps))) == steps
    with pytest.raises(KeyboardInterrupt):
        for _ in loader:
            raise KeyboardInterrupt
    del loader
    wait_until(lambda: held() <= before)


def test_workers_share_no_memory_with_the_training_process(tmp_path):
    dataset = numbers(tmp_path, 8).map(lambda number: torch.full((200_000,), number))
    loader = sf.StreamingDataLoader(
        dataset,
        4,
        num_workers=1,
        collate_fn=lambda samples: torch.utils.data.default_collate(samples).is_shared(),
    )
    assert list(loader) == [False, False]
    assert not any(batch.is_shared() for batch in sf.StreamingDataLoader(dataset, 4, num_workers=1))


def test_large_files_leave_a_worker_as_the_bytes_that_they_were(tmp_path):
    files = [os.urandom(size) for size in (20_000, 0, 5, 9_000_000, 16_384)] + [
        None,
        "text",
        bytearray(30_000),
    ]
    dataset = store(tmp_path, [{"file": file} for file in files])
    [batch] = sf.StreamingDataLoader(dataset, len(files), num_workers=1)
    assert batch["file"] == files and list(map(type, batch["file"])) == list(map(type, files))


def test_a_large_file_that_many_rows_share_leaves_a_worker_once(tmp_path):
    files = [os.urandom(20_000), os.urandom(20_000)]
    store(tmp_path, [{"file": row % 2} for row in range(8)])
    dataset = sf.StreamingDataset(tmp_path, transform={"file": files.__getitem__})
    [batch] = sf.StreamingDataLoader(dataset, 8, num_workers=1)
    assert batch["file"] == files * 4 and len(set(map(id, batch["file"]))) == 2


def test_bytes_whose_reading_is_cut_short_arrive_whole_unless_the_sender_has_gone():
    data = os.urandom(1 << 20)
    message = b"".join(messages.pack(pickle.PickleBuffer(data)))
    sender, receiver = messages.connect()
    receiver.settimeout(60)  # a read then returns what has arrived so far, as it does after a signal

    def send():
        with sender:
            for start in range(0, len(message), 1000):
                sender.sendall(message[start : start + 1000])
            sender.sendall(message[:-1])

    with receiver, ThreadPoolExecutor(1) as thread:
        thread.submit(send)
        received = messages.unpack(messages.receive(receiver))
        assert type(received) is bytes and received == data
        with pytest.raises(EOFError):
            messages.receive(receiver)


def test_workers_read_only_so_far_ahead(tmp_path):
    made = multiprocessing.Value("i", 0)

    def collate(_):
        made.value += 1
        return torch.zeros(16 << 20, dtype=torch.uint8)  # more than a socket holds

    options = {"num_workers": 1, "prefetch_factor": 3, "multiprocessing_context": "fork"}
    batches = iter(sf.StreamingDataLoader(numbers(tmp_path, 50), 1, collate_fn=collate, **options))
    next(batches)
    wait_until(lambda: made.value >= 1 + 3)
    time.sleep(0.5)
    assert made.value <= 1 + 3 + 2  # one more at each end of the socket


def test_a_pass_that_is_collected_late_on_another_thread_leaves_the_next_alone(tmp_path):
    loader = sf.StreamingDataLoader(numbers(tmp_path, 60), 2, num_workers=2, persistent_workers=True)
    for _ in range(10):
        cycle = [iter(loader)]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        collector = threading.Thread(target=gc.collect, args=(1,))
        collector.start()
        assert flat(loader) == list(range(60))
        collector.join()


def test_a_forked_worker_finalizes_none_of_its_parents_garbage(tmp_path):
    class Cycle:
        def __del__(self):  # one that waits for a thread of the parent would hang the worker
            (tmp_path / f"finalized-{os.getpid()}").touch()

    def drop_and_allocate(holder):
        holder.cycle = None
        holder.lists = [[] for _ in range(100_000)]

    loader = telling(tmp_path, num_workers=2, multiprocessing_context="fork")
    gc.collect()
    holder = threading.Event()
    holder.cycle = Cycle()
    holder.cycle.itself = holder.cycle
    multiprocessing.util.register_after_fork(holder, drop_and_allocate)
    assert len(pids(loader, 2)) == 2
    assert not list(tmp_path.glob("finalized-*"))
    assert gc.isenabled()


@pytest.mark.parametrize("enabled", [True, False])
def test_a_forked_worker_collects_garbage_if_its_parent_does(tmp_path, enabled):
    options = {"num_workers": 1, "multiprocessing_context": "fork", "collate_fn": lambda _: gc.isenabled()}
    if not enabled:
        gc.disable()
    try:
        assert [*sf.StreamingDataLoader(numbers(tmp_path, 4), 2, **options), gc.isenabled()] == [enabled] * 3
    finally:
        gc.enable()


def test_so_does_a_fork_that_another_thread_makes_while_workers_start():
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(not gc.isenabled()))
    with lifetime.starting_workers():
        thread = threading.Thread(target=child.start)
        thread.start()
        thread.join()
    child.join()
    assert child.exitcode == 0


def test_threads_take_turns_at_forking_workers(tmp_path, monkeypatch):
    forking, fork, overlaps = [], os.fork, []

    def slow_fork():
        forking.append(None)
        time.sleep(0.05)
        overlaps.append(len(forking) > 1)
        forking.pop()
        return fork()

    monkeypatch.setattr(os, "fork", slow_fork)
    loader = telling(tmp_path, num_workers=2, multiprocessing_context="fork")
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda _: len(list(loader)), range(3))) == [200] * 3
    assert len(overlaps) >= 4
    assert not any(overlaps)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_fork_goes_on_with_an_open_pass_and_does_not_disturb_it(tmp_path, workers):
    batches = iter(sf.StreamingDataLoader(numbers(tmp_path, 400), 2, num_workers=workers))
    head = flat(itertools.islice(batches, 3))
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(head + flat(batches) != list(range(400)))
    )
    child.start()
    child.join()
    assert child.exitcode == 0
    assert head + flat(batches) == list(range(400))


def test_a_daemon_process_is_told_that_it_can_have_no_workers(tmp_path):
    inner = sf.StreamingDataLoader(numbers(tmp_path, 4), num_workers=1)
    outer = sf.StreamingDataLoader(numbers(tmp_path, 4), num_workers=1, collate_fn=lambda _: list(inner))
    with pytest.raises(WorkerError, match=r"cannot be started.*daemon"):
        list(outer)


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by signal 9.*out of memory"),
        (lambda: os._exit(3), "exited with code 3"),
    ],
)
def test_a_dead_worker_is_an_error_and_the_state_resumes(tmp_path, failure, message):
    dataset, before = numbers(tmp_path, 100), set(psutil.Process().children())
    loader = sf.StreamingDataLoader(dataset.map(fails_at(42, failure)), 4, num_workers=3)
    seen = []
    with pytest.raises(WorkerError, match=rf"Worker 1 \(pid \d+\) .*{message}"):
        for batch in loader:
            seen += batch.tolist()
    assert set(psutil.Process().children()) <= before
    resumed = sf.StreamingDataLoader(dataset, 4)
    resumed.load_state_dict(loader.state_dict())
    assert seen + flat(resumed) == list(range(100))


def test_a_dead_worker_is_noticed_while_its_own_child_holds_the_connection(tmp_path):
    reading, writing = os.pipe()

    def die_leaving_a_child():
        if not os.fork():
            os.close(writing)
            os.read(reading, 1)
        os._exit(3)

    dataset = numbers(tmp_path, 8).map(fails_at(5, die_leaving_a_child))
    try:
        with pytest.raises(WorkerError, match="exited with code 3"):
            list(sf.StreamingDataLoader(dataset, 4, num_workers=1, multiprocessing_context="fork"))
    finally:
        os.close(reading), os.close(writing)


def test_a_persistent_worker_that_was_killed_is_replaced_after_the_error(tmp_path):
    loader = telling(tmp_path, num_workers=2, persistent_workers=True)
    workers = pids(loader, 2)
    os.kill(min(workers), signal.SIGKILL)
    wait_until(lambda: min(workers) not in running(workers))
    with pytest.raises(WorkerError, match=f"pid {min(workers)}"):
        list(loader)
    assert not running(workers)
    assert len(list(loader)) == 200


def test_a_stalled_worker_times_out_and_is_ended(tmp_path):
    dataset, before = numbers(tmp_path, 8).map(fails_at(0, threading.Event().wait)), held()
    with pytest.raises(StallError, match=r"worker 0 \(pid \d+\) within timeout=0\.3 s"):
        list(sf.StreamingDataLoader(dataset, 4, num_workers=2, timeout=0.3))
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("workers", [0, 2])
def test_pin_memory_pins_if_there_is_an_accelerator_and_else_does_nothing(tmp_path, workers):
    dataset = store(tmp_path, [{"id": number, "name": "a"} for number in range(8)])
    batches = list(sf.StreamingDataLoader(dataset, 4, pin_memory=True, num_workers=workers))
    assert flat(batch["id"] for batch in batches) == list(range(8))
    assert [batch["name"] for batch in batches] == [["a"] * 4] * 2
    assert all(batch["id"].is_pinned() == torch.cuda.is_available() for batch in batches)


class Pinnable:
    """A batch that becomes the number of cores that pinning it may use."""

    def __init__(self, _):
        pass

    def pin_memory(self):
        return torch.get_num_threads()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_thread_that_pins_uses_one_core_and_the_trainer_keeps_its_own(tmp_path, monkeypatch, workers):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: -1)  # which selects no device
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        options = {"num_workers": workers, "collate_fn": Pinnable, "pin_memory": True}
        assert set(sf.StreamingDataLoader(numbers(tmp_path, 8), 2, **options)) == {1 if workers else 3}
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
