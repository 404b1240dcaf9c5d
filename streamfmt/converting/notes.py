"""Shows each note of a conversion once, whichever processes come upon it."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import xxhash


class UniqueNotes:
    """Passes each message to `note` once.

    Workers get copies of this object. The first copy to meet a message claims it by creating a file in
    `folder`. A copy that cannot reach the folder, as on another machine of a Ray cluster, shows the message
    itself, since a repeated note is better than a lost one.
    """

    def __init__(self, note: Callable[[str], None], folder: str | None = None) -> None:
        self._note = note
        self._folder = folder
        self._seen: set[str] = set()

    def __call__(self, message: str) -> None:
        if message in self._seen:
            return
        self._seen.add(message)
        if not self._claimed_elsewhere(message):
            self._note(message)

    def _claimed_elsewhere(self, message: str) -> bool:
        """Try to claim a message, and return whether another process already has."""
        if self._folder is None:
            return False
        name = xxhash.xxh3_128_hexdigest(ascii(message).encode())
        try:
            Path(self._folder, name).touch(exist_ok=False)
        except OSError as error:
            return isinstance(error, FileExistsError)
        return False


@contextlib.contextmanager
def shared_notes(note: Callable[[str], None]) -> Iterator[UniqueNotes]:
    """Yield a `UniqueNotes` whose copies on this machine share a temporary folder, if one can be made."""
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(
                tempfile.TemporaryDirectory(prefix="streamfmt-notes-", ignore_cleanup_errors=True)
            )
        except OSError:
            folder = None
        yield UniqueNotes(note, folder)
