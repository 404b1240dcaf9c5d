"""What every input format provides: a way to cut a file into pieces, and to read one piece."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, ClassVar, Generic, TypeVar

from streamfmt.errors import ColumnError, InputError
from streamfmt.options import suggest
from streamfmt.sources.compressed import estimate_size
from streamfmt.sources.files import Files, SourceFile
from streamfmt.sources.labels import Labels
from streamfmt.sources.options import ReadOptions

Piece = TypeVar("Piece")

#: Pieces never depend on the worker count, so neither does the dataset.
PIECE_BYTES = 1 << 20
_MOST_FILES_CUT = 64
#: How many files a preview reads from.
PREVIEW_FILES = 8


class AmbiguousInputError(InputError):
    """The input can be read in several ways. Skipping does not apply: an option must settle it."""


def no_column(name: str, known: Collection[str], option: str) -> ColumnError:
    """Return the error for an option that names a column which the input lacks."""
    listing = ", ".join(map(repr, itertools.islice(known, 30))) or "none"
    hint = suggest(name, known)
    return ColumnError(f"The input has no column {name!r}.{hint} Give {option} one of these: {listing}.")


@dataclass(frozen=True, slots=True)
class Bad:
    """Stands for a record that cannot be read."""

    reason: str


#: Pairs of a line or row number and a sample or a `Bad`. The number is None if the whole file is the record.
Records = Iterator[tuple[int | None, Any]]


@dataclass(frozen=True)
class Context:
    """The options, the files and the callbacks that all readers of one conversion share."""

    options: ReadOptions
    files: Files
    note: Callable[[str], None]  # tells the user about a decision or an omission
    classes: Sequence[str] = ()  # those of the dataset that is appended to
    types: Mapping[str, str] = field(default_factory=dict)  # of that dataset's columns, where they have one
    map: Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]] = map  # runs a first pass
    skips: bool = False  # bad records are left out, so what follows one is still wanted
    preview: bool = False  # only the first samples are wanted, so a first pass reads little
    labels: Labels = field(default_factory=Labels)  # from the folders of the files


class Reader(abc.ABC, Generic[Piece]):
    """Reads files of one format. It is built in the main process, and copied to the workers."""

    #: The fields of `ReadOptions` that apply to this format, beside those that apply to all.
    settings: ClassVar[tuple[str, ...]] = ()
    #: What errors call a record, as in "line 7" or "row 7".
    unit: str = "line"
    #: The columns that samples can have, if that is known without reading them.
    columns: Collection[str] | None = None
    #: The names that labels stand for.
    classes: Sequence[str] = ()
    #: What else the dataset should record.
    metadata: Mapping[str, Any] = MappingProxyType({})

    def __init__(self, sources: Sequence[SourceFile], context: Context) -> None:
        self.context = context
        self.options = context.options
        self.files = context.files

    @abc.abstractmethod
    def cut(self, file: SourceFile) -> Iterator[Piece]:
        """Yield small picklable pieces that can be read independently. This runs serially: keep it cheap."""

    @abc.abstractmethod
    def read(self, file: SourceFile, piece: Piece) -> Records:
        """Yield the records of a piece."""

    def read_columns(self, file: SourceFile, piece: Piece) -> Records:
        """Yield the same records, but where the format allows it, a run of good ones as one `RawBlock`."""
        return self.read(file, piece)

    def wants(self, column: str) -> bool:
        """Return whether a column is to be stored: --columns names it, or was not given."""
        return self.options.columns is None or column in self.options.columns

    def cuts(self, file: SourceFile, total_size: int) -> bool:
        """Return whether the main process cuts this file, to share its pieces among the workers.

        A file that is a small part of the input goes whole to one worker instead.
        """
        return file.size * _MOST_FILES_CUT > total_size

    def estimate_pieces(self, file: SourceFile) -> int:
        """Return about how many pieces `cut` would yield, for the progress bar."""
        return 1 + estimate_size(self.files, file) // PIECE_BYTES


class ExtendedReader(Reader[Piece]):
    """Reads what another reader does, and adds columns to it."""

    def __init__(self, inner: Reader[Any], added: Iterable[str], context: Context) -> None:
        super().__init__((), context)
        self.inner = inner
        self.unit, self.classes, self.metadata = inner.unit, inner.classes, inner.metadata
        self.columns = None if inner.columns is None else [*inner.columns, *added]
