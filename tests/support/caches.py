"""Made-up entries for cache tests, and a watcher of the disk that they use."""

import contextlib
import glob
import math
import os
import random
import threading

from streamfmt.cache.cache import Wanted

SIZE = 10_000


def entry(number, size=SIZE, until=0, again=math.inf):
    return Wanted(f"{number:032x}", size, until, again)


def content(wanted):
    return random.Random(wanted.key).randbytes(wanted.size)


def fetch(cache, wanted, clock=None, check=None, before_download=None):
    """Fetch entries from a made-up store, and check what comes back."""

    def download(numbers):
        if before_download:
            before_download([wanted[number] for number in numbers])
        return [content(wanted[number]) for number in numbers]

    held = cache.fetch(wanted, download, clock, check)
    assert [one.data.tobytes() for one in held] == [content(one) for one in wanted]
    assert not any(one.data.flags.writeable for one in held)
    return held


def kept(cache):
    """Return the numbers of the entries on disk, without using them."""
    return {int(name, 16) for name in os.listdir(cache.folder) if len(name) == 32}


def disk_used(folder):
    """Return the bytes in a folder and of the folder, each file by its length or its blocks."""
    total = 0
    with contextlib.suppress(FileNotFoundError):
        for name in [*os.listdir(folder), "."]:
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(os.path.join(folder, name))
                total += max(status.st_size, 512 * status.st_blocks)
    return total


def deleted_but_mapped(folder):
    """Return the bytes of the files that were deleted from a folder, and that this process still maps."""
    sizes = {}
    for path in glob.glob("/proc/self/maps"):
        with open(path) as maps:
            for line in maps:
                if folder in line and line.endswith("(deleted)\n"):
                    span, _, _, _, inode, *_ = line.split()
                    start, end = (int(address, 16) for address in span.split("-"))
                    sizes[inode] = end - start
    return sum(sizes.values())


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
