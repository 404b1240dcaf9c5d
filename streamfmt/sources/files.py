"""Finds the files that paths, folders, globs and URLs name, and opens them."""

from __future__ import annotations

import contextlib
import datetime
import glob
import io
import os
import posixpath
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

import bracex

from streamfmt.errors import NotFoundError, OptionError
from streamfmt.options import suggest
from streamfmt.storage.executors import in_parallel
from streamfmt.storage.location import redact
from streamfmt.storage.opening import is_on_web, web_options
from streamfmt.storage.retry import DEFAULT_RETRY_SECONDS
from streamfmt.storage.store import Store

# Left by file managers and archivers, like every name that starts with a dot.
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "icon\r", "__pycache__"}
_WILDCARD = re.compile(r"[*?\[]")
_STAMP_KEYS = (
    "ETag",
    "etag",
    "generation",
    "LastModified",
    "last_modified",
    "Last-Modified",
    "mtime",
    "created",
)
_REQUEST_BYTES = 8 << 20


@dataclass(frozen=True, slots=True)
class SourceFile:
    """One file of raw input, or a folder that holds none."""

    root: str  # an absolute path or a URL
    name: str  # its place below the root; a folder's is empty or ends in "/"
    size: int
    stamp: str  # changes when the content does
    named: bool  # the user named this very file, and not a folder or a glob
    attached: tuple[tuple[str, SourceFile], ...] = ()  # files that are read with it, each after its role

    @property
    def folder(self) -> str:
        return self.name.rpartition("/")[0]

    @property
    def basename(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def local(self) -> bool:
        return "://" not in self.root

    @property
    def path(self) -> str:
        """Where it lies, with no secret."""
        root = self.root if self.local else redact(self.root)
        return root + self.name if root.endswith("/") else f"{root}/{self.name}"

    def __str__(self) -> str:
        return self.path.removeprefix(os.getcwd() + os.sep)


@dataclass(frozen=True, slots=True)
class FileRange:
    """Bytes of a file, which a worker reads for itself."""

    start: int
    end: int


class Files:
    """Access to raw input, wherever it lies."""

    def __init__(
        self,
        storage_options: dict[str, Any] | None = None,
        places: Sequence[str] = (),
        retry_seconds: float = DEFAULT_RETRY_SECONDS,
    ) -> None:
        """`places` are all that the options were given for: the sources and the destination."""
        self._storage_options = storage_options
        self._retry_seconds = retry_seconds
        self._web_options = web_options(filter(None, places), storage_options)
        self._stores: dict[str, Store] = {}

    def find(self, sources: Sequence[str]) -> list[SourceFile]:
        """Return the files of each source in turn, sorted by name within a source, and its empty folders."""
        urls = [url for source in sources for url in _expand(source.removeprefix("file://"))]
        are_remote = sum("://" in url for url in urls) > 1
        found = (in_parallel if are_remote else map)(self._find, urls)
        files = [
            file for group in found for file in sorted(group, key=lambda file: file.name.replace("/", "\0"))
        ]
        roots = {file.root for file in files}
        if len(roots) > 1 and roots == {file.root for file in files if "/" not in file.name}:
            # A shell turns photos/* into its class folders, whose names are the labels, and loose files.
            above = set(map(posixpath.dirname, roots))
            return [file if file.root in above else _seen_from_above(file) for file in files]
        return files

    def look_up(self, root: str, name: str) -> SourceFile | None:
        """Return the file of this name, if there is one."""
        if "://" not in root:
            try:
                return _local_file(root, name, named=False)
            except (OSError, ValueError):  # the name may be any text
                return None
        store = self.store(root)
        try:
            info = store.call(f"find {store.show(name)}", lambda fs: fs.info(store.path(name)))
        except NotFoundError:
            return None
        return None if info["type"] == "directory" else _remote_file(root, name, info, named=False)

    def beside(self, file: SourceFile, name: str) -> SourceFile | None:
        """Return the file of this name in the folder of `file`, if there is one."""
        return self.look_up(file.root, posixpath.join(file.folder, name))

    def in_folder(self, root: str, folder: str) -> list[SourceFile]:
        """Return the files that lie directly in a folder, if it can be listed."""
        found: list[SourceFile] = []
        with contextlib.suppress(NotFoundError, OptionError, FileNotFoundError, NotADirectoryError):
            if "://" not in root:
                with os.scandir(os.path.join(root, folder)) as entries:
                    held = sorted(
                        entry.name for entry in entries if entry.is_file() and is_visible(entry.name)
                    )
                found = [_local_file(root, posixpath.join(folder, name), named=False) for name in held]
            elif not is_on_web(root):
                found = [file for file in self._list(root, posixpath.join(folder, "*.*")) if file.basename]
        return found

    def open(self, file: SourceFile, read_ahead: bool = True) -> io.BufferedReader:
        if file.local:
            return open(file.path, "rb")
        return io.BufferedReader(RangeStream(self, file), _REQUEST_BYTES if read_ahead else 1)

    def read(self, file: SourceFile, span: FileRange | None = None) -> bytes:
        start, end = (span.start, span.end) if span else (0, file.size)
        if not file.local:
            return self.store(file.root).read(file.name, start, end)
        with open(file.path, "rb") as stream:
            stream.seek(start)
            return stream.read(end - start)

    def fetch(self, file: SourceFile, content: bytes | FileRange) -> bytes:
        """Return bytes that travelled either as themselves or as their place in `file`."""
        return self.read(file, content) if isinstance(content, FileRange) else content

    def store(self, root: str) -> Store:
        if root not in self._stores:
            options = self._web_options if is_on_web(root) else self._storage_options
            self._stores.setdefault(root, Store(root, options, self._retry_seconds))
        return self._stores[root]

    def _find(self, source: str) -> list[SourceFile]:
        if not source:
            raise OptionError("A source is an empty string. Give a file, a folder, a glob or a URL.")
        find = self._find_remote if "://" in source else _find_local
        try:
            files = list(find(source))
        except NotFoundError:
            with contextlib.suppress(NotFoundError):
                return list(find(f"{source}.idx"))  # Megatron's files go by their common prefix
            raise
        if not files:
            raise no_files(redact(source))
        return files

    def _find_remote(self, url: str) -> Iterator[SourceFile]:
        # What surrounds the path stays with the root: a signed query, or the other links of a chain.
        web = is_on_web(url)
        start = url.index("://") + len("://")
        end = url.find("?" if web else "::", start) % (len(url) + 1)
        path = url[start:end].rstrip("/")
        pattern = None if web else _WILDCARD.search(path)
        folder = path[: pattern.start() if pattern else None].rpartition("/")[0]
        root, name = url[:start] + folder + url[end:], path[len(folder) :].lstrip("/")
        if pattern:
            yield from self._list(root, name)
            return
        store = self.store(url)
        info = store.call(f"find {store.url}", lambda fs: fs.info(store.path("")))
        if info["type"] == "directory":
            yield from self._list(url, None)
        else:
            yield _remote_file(root, unquote(name) if web else name, info, named=True)

    def _list(self, root: str, pattern: str | None) -> Iterator[SourceFile]:
        store = self.store(root)
        base = store.path("").rstrip("/")

        def search(fs: Any) -> dict[str, Any]:
            if pattern is None:
                return dict(fs.find(base, detail=True, withdirs=True))
            matches = dict(fs.glob(f"{base}/{pattern}", detail=True))
            if not pattern.endswith("**"):
                for folder in [path for path, info in matches.items() if info["type"] == "directory"]:
                    matches |= fs.find(folder, detail=True)
            return matches

        filled: set[str] = set()
        folders: set[str] = set()
        for path, info in store.call(f"list {store.url}", search).items():
            name = path.removeprefix(base).strip("/")
            if not is_visible(name):
                continue
            if info["type"] == "directory" or path.endswith("/"):
                folders.add(name)
            else:
                filled.add(posixpath.dirname(name))
                yield _remote_file(root, name, info, named=False)
        for name in folders - filled - set(map(posixpath.dirname, folders | filled)):
            yield SourceFile(root, f"{name}/", 0, "", named=False)


class RangeStream(io.RawIOBase):
    """A remote file, read by ranges so that a failed request repeats only itself."""

    def __init__(self, files: Files, file: SourceFile) -> None:
        self._files, self.file, self._position = files, file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self.file.size)
        data = self._files.read(self.file, FileRange(self._position, end)) if end > self._position else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def no_files(place: str) -> NotFoundError:
    return NotFoundError(f"No files found at {place}. Check the name; hidden files do not count.")


def _expand(source: str) -> Iterable[str]:
    """Return the names that braces stand for, as in shard-{000..127}.tar."""
    if "{" not in source or os.path.lexists(source):
        return [source]
    return bracex.iexpand(source, keep_escapes=True, limit=0)


def _find_local(source: str) -> Iterator[SourceFile]:
    path = os.path.abspath(os.path.expanduser(source))
    if os.path.isdir(path):
        yield from _walk(path, "", frozenset())
    elif os.path.isfile(path):
        yield _local_file(*os.path.split(path), named=True)
    elif source == "-" or os.path.exists(path):
        raise OptionError(f"{source} is a pipe or a device, and input is read more than once. Give a file.")
    elif _WILDCARD.search(source):
        root = path
        while not os.path.isdir(root):
            root = os.path.dirname(root)
        names = glob.glob(os.path.relpath(path, root), root_dir=root, recursive=True)
        yield from {file for name in names if is_visible(name) for file in _walk(root, name, frozenset())}
    else:
        folder, name = os.path.split(path)
        hint = suggest(name, os.listdir(folder)) if os.path.isdir(folder) else ""
        raise NotFoundError(f"{source} does not exist.{hint}")


def _walk(root: str, name: str, above: frozenset[str]) -> Iterator[SourceFile]:
    path = os.path.join(root, name)
    if not os.path.isdir(path):
        yield _local_file(root, name, named=False)
    elif (real := os.path.realpath(path)) not in above:  # links may form a loop
        with os.scandir(path) as listing:
            entries = [(entry.name, entry.is_dir()) for entry in listing if is_visible(entry.name)]
        prefix = posixpath.join(name, "")
        if not entries:
            yield SourceFile(root, prefix, 0, "", named=not name)
        for entry, is_folder in entries:
            if is_folder:
                yield from _walk(root, prefix + entry, above | {real})
            else:
                yield _local_file(root, prefix + entry, named=False)


def _local_file(root: str, name: str, named: bool) -> SourceFile:
    path = f"{root.rstrip('/')}/{name}"
    try:
        status = os.stat(path)
    except FileNotFoundError:
        raise NotFoundError(f"{path} is a link to nothing. Fetch its target, or remove it.") from None
    if not stat.S_ISREG(status.st_mode):
        raise OptionError(f"{path} is a pipe or a device. Give a glob that leaves it out.")
    return SourceFile(root, name, status.st_size, str(status.st_mtime_ns), named)


def _remote_file(root: str, name: str, info: dict[str, Any], named: bool) -> SourceFile:
    stamp = next((info[key] for key in _STAMP_KEYS if info.get(key)), "")
    # A listing and a look-up must agree, though they may spell a time differently.
    stamp = str(stamp.timestamp() if isinstance(stamp, datetime.datetime) else stamp)
    file = SourceFile(root, name, info.get("size") or 0, stamp, named)
    if info.get("size") is None:
        raise OptionError(f"The server does not tell the size of {file}. Download it, and convert the copy.")
    # GCS and Azure list such a file's compressed size, and their libraries deliver it unpacked.
    if (info.get("contentEncoding") or info.get("content_settings", {}).get("content_encoding")) == "gzip":
        raise OptionError(
            f'{file} is stored with "Content-Encoding: gzip", so it cannot be read by range. '
            "Remove that from its metadata, or download it and convert the copy."
        )
    return file


def _seen_from_above(file: SourceFile) -> SourceFile:
    root, _, folder = file.root.rpartition("/")
    if not folder or root.endswith(":/") or "::" in file.root or file.root.startswith("http"):
        return file
    return replace(file, root=root or "/", name=f"{folder}/{file.name}")


def is_visible(name: str) -> bool:
    if "/" in name:
        return all(map(is_visible, name.split("/")))
    return bool(name) and name[0] != "." and name.lower() not in _CLUTTER
