"""Made-up entries for cache tests, and a watcher of the disk that they use."""

import contextlib
import glob
import mmap
import os
import random
import threading

from streamfmt.cache import Entry

SIZE = 10_000


def entry(number, size=SIZE):
    return Entry(f"{number:032x}", size)


def content(wanted):
    return random.Random(wanted.key).randbytes(wanted.size)


def fetch(cache, wanted, use=None, before_download=None, **options):
    """Fetch an entry from a made-up store, and check what comes back. Return its pin, if it was kept."""

    def download():
        if before_download:
            before_download(wanted)
        return content(wanted)

    found = cache.fetch(wanted, download, use, **options)
    assert found is None or found[:] == content(wanted)
    return found if isinstance(found, mmap.mmap) else None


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
