"""Made-up entries for cache tests."""

import glob
import mmap
import os
import random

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
