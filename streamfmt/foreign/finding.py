"""Finds the files of another format by the rules of `convert`, or says why they cannot be read in place."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Sequence

from streamfmt.cache import Cache
from streamfmt.errors import (
    AccessError,
    CorruptDataError,
    InputError,
    NotFoundError,
    OptionError,
    StreamfmtError,
    import_extra,
)
from streamfmt.foreign.access import SourceAccess
from streamfmt.foreign.litdata import LitdataShards
from streamfmt.foreign.mds import MdsShards
from streamfmt.foreign.megatron import MegatronShards
from streamfmt.foreign.shards import Shards
from streamfmt.sources import names
from streamfmt.sources.files import SourceFile
from streamfmt.sources.layouts import leftovers, splits
from streamfmt.sources.layouts.find import find_layout
from streamfmt.sources.layouts.layout import SourceLayout, read_json
from streamfmt.sources.options import ReadOptions
from streamfmt.sources.reader import AmbiguousInputError, Context
from streamfmt.storage.executors import in_parallel
from streamfmt.storage.location import Location
from streamfmt.storage.opening import is_on_web
from streamfmt.storage.store import Store

_INDEX = "index.json"
_INDEXED = ("parquet", "mds", "litdata", "megatron")
_OURS = re.compile(r"(^|/)(versions/\d{8,18}\.json|(chunks|dictionaries|runs|tables)/[0-9a-f]{32}[\w.]*)$")
_LITDATA_CHUNK = re.compile(r"chunk-\d+-\d+(\.\w+)?\.bin")
_SENTENCE_WITH_A_FLAG = re.compile(r"(?<=\. )(To|For|If|Give) (?:(?!\. ).)*? --\w.*", re.DOTALL)


def find_shards(
    stores: Sequence[Store], format: str | None, refusal: StreamfmtError | None, cache: Cache
) -> tuple[str, Shards, list[str]]:
    """Return a name for some places, the shards that lie there, and what the user should know of them.

    `refusal` says why the one place is no dataset of ours. It is raised if nothing else lies there either.
    """
    places = [store.location for store in stores]
    access = SourceAccess(stores[0].storage_options, places, stores[0].retry_seconds)
    access.remembered = {}
    name = _name(places)
    try:
        places = _pinned(access, places)
        found = [file for file in _find(access, places) if file.basename]
    except (NotFoundError, AccessError, OptionError) as error:
        is_pattern = isinstance(error, NotFoundError) and re.search(r"[*{]", name)
        raise error if refusal is None or is_pattern else refusal from None
    if ours := [file.name for file in found if _OURS.search(file.name)]:
        is_dataset = any(file.name == _INDEX or file.name.startswith("versions/") for file in found)
        if isinstance(refusal, NotFoundError) and not is_dataset:
            raise _uncommitted(name, ours) or refusal
        raise refusal or OptionError(
            f"{name} holds a dataset of streamfmt's. Give its URL alone, and no other format. To join "
            "several, use CombinedStreamingDataset or merge."
        )
    if all(map(leftovers.is_companion, found)) and not any(_listed_names(access, file) for file in found):
        raise refusal or NotFoundError(f"There is no data at {name}. Check the path.")
    notes: list[str] = []
    context = Context(ReadOptions(format=format, arrays=True), access, notes.append, preview=True)
    layout = _layout(found, name, context, refusal)
    splits.note_joined(layout, context)
    leftovers.note_gaps_and_copies(layout, context)
    for reason, files in layout.left_out.items():
        if others := [file for file in files if not leftovers.is_companion(file)]:
            notes.append(f"{reason} are left out: {len(others):,}, such as {others[0]}.")
    try:
        shards = _open(layout, [file for file in found if file.basename == _INDEX], access, cache)
    except CorruptDataError as error:
        if format is None or any(names.kind(file.name) == format for file in layout.files):
            raise
        raise CorruptDataError(f"{error} Or, if it is not {format}, leave out format=.") from error
    access.remembered = None
    return _name(places), shards, list(map(_for_a_dataset, dict.fromkeys(notes)))


def _uncommitted(name: str, ours: list[str]) -> NotFoundError | None:
    """Return the error for a folder with files of our format, if those show why it is no dataset."""
    if root := next((own for own in ours if "/versions/" in own), None):
        inner = f"{name.rstrip('/')}/{root.rpartition('/versions/')[0]}"
        return NotFoundError(f"There is no dataset at {name}, but there is one at {inner}. Give that.")
    if not all(map(_OURS.fullmatch, ours)):
        return None
    way_out = "write the dataset again"
    if any(own.startswith("runs/") for own in ours):
        way_out = "run the same command again, or the same call with resume=True"
    return NotFoundError(
        f"There is no dataset at {name} yet: its writer has not finished. Wait for it, or if it was "
        f"interrupted, {way_out}."
    )


def _name(places: list[str]) -> str:
    first = Location(places[0], None).url
    return first if len(places) == 1 else f"{first} and {len(places) - 1:,} more"


def _pinned(access: SourceAccess, places: list[str]) -> list[str]:
    """Return the places, with those on the Hub at the commit that their revision stands for now."""
    commits: dict[tuple[str, str], str] = {}

    def pin(place: str) -> str:
        path = place.removeprefix("hf://")
        return "hf://" + access.store(place).call(f"find {place}", lambda fs: str(fs.pinned(path, commits)))

    return [pin(place) if place.startswith("hf://") else place for place in places]


def _find(access: SourceAccess, places: list[str]) -> list[SourceFile]:
    """Return the files at some places. An index stands for its folder, and on the web for its listing."""
    places = [re.sub(rf"/{re.escape(_INDEX)}(?=$|\?)", "", place) for place in places]
    if len(places) == 1 and is_on_web(places[0]) and not names.kind(places[0].partition("?")[0]):
        with contextlib.suppress(AccessError):
            if (index := access.look_up(places[0], _INDEX)) and (listed := _listed_names(access, index)):
                files = in_parallel(lambda name: access.look_up(index.root, name), listed)
                return [index, *filter(None, files)]
    return access.find(places)


def _listed_names(access: SourceAccess, index: SourceFile) -> list[str]:
    """Return the files that an index of mosaic's or litdata's lists, or nothing for any other file."""
    with contextlib.suppress(LookupError, TypeError):
        if index.basename == _INDEX and (shards := read_json(access, index, "shards")):
            return [
                str(own[key]["basename"]) for own in shards for key in ("raw_data", "zip_data") if own[key]
            ]
        if index.basename == _INDEX:
            return [str(chunk["filename"]) for chunk in read_json(access, index, "chunks")]
    return []


def _layout(
    found: list[SourceFile], name: str, context: Context, refusal: StreamfmtError | None
) -> SourceLayout:
    """Return the layout of some files, if they have an index."""
    try:
        layout = find_layout(found, context)
    except AmbiguousInputError:
        if known := next((file for file in found if names.kind(file.name) in _INDEXED), None):
            raise InputError(
                f"{name} has {known} among other kinds of file. To read only that kind, give "
                f"format={names.kind(known.name)!r}, or a glob. To read several kinds, open each alone and "
                "join them with CombinedStreamingDataset."
            ) from None
        layout = SourceLayout(found)
    if layout.format in _INDEXED and not layout.file_columns:
        return layout
    if refusal is not None and not isinstance(refusal, NotFoundError | OptionError):
        raise refusal
    file = next((file for file in layout.files if not leftovers.is_companion(file)), found[0])
    if _LITDATA_CHUNK.fullmatch(file.basename):
        raise (type(refusal) if refusal else OptionError)(
            f"There is no dataset at {name}: {file} is named as a chunk of litdata's, which cannot be read "
            f"without its {_INDEX}. Give the folder that holds both. litdata writes that file last."
        )
    sources = shlex.quote(name) if refusal else f"{shlex.quote(file.path)} ..."
    doubt = "" if names.kind(file.name) else f" If it is one of {', '.join(_INDEXED)}, give format=."
    raise (type(refusal) if refusal else OptionError)(
        f"There is no dataset at {name}: {file} has no index that tells where each sample lies, so it cannot "
        f"be read in place.{doubt} Convert it once: streamfmt convert {sources} NEW_FOLDER"
    )


def _open(layout: SourceLayout, indexes: list[SourceFile], access: SourceAccess, cache: Cache) -> Shards:
    if layout.format == "mds":
        return MdsShards(access, layout.files, indexes, cache)
    if layout.format == "litdata":
        return LitdataShards(access, layout.files)
    if layout.format == "megatron":
        return MegatronShards(access, layout.files, cache)
    import_extra("pyarrow.parquet", "arrow", "Reading Parquet")
    from streamfmt.foreign.parquet import ParquetShards

    return ParquetShards(access, layout.files, cache)


def _for_a_dataset(note: str) -> str:
    """Return a note with advice that a dataset can follow, in place of a flag of `convert`."""
    advice = "To take only some of the files, give their folder, a glob or a list."
    if "--subset" not in note:
        advice = '"streamfmt convert" has more options.'
    return _SENTENCE_WITH_A_FLAG.sub(advice, note)
