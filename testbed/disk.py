"""Measures the disk that a cache uses, without the code under test."""

import contextlib
import os
import threading


def disk_used(folder):
    """Return the bytes in a folder and of the folder, each file by its length or its blocks."""
    total = 0
    with contextlib.suppress(FileNotFoundError):
        for name in [*os.listdir(folder), "."]:
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(os.path.join(folder, name))
                total += max(status.st_size, 512 * status.st_blocks)
    return total


@contextlib.contextmanager
def watch_disk(folder):
    """Yield a list that fills with the folder's size until the block ends."""
    sizes, done = [], threading.Event()

    def poll():
        while not done.wait(0.001):
            sizes.append(disk_used(folder))

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield sizes
    finally:
        done.set()
        thread.join()
        sizes.append(disk_used(folder))
