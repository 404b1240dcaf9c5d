"""The shards of other loaders and downloaders: MDS, litdata, img2dataset, and files of token ids."""

from __future__ import annotations

import contextlib
import dataclasses

from streamfmt.errors import InputError, NotFoundError
from streamfmt.sources import names
from streamfmt.sources.compressed import open_content
from streamfmt.sources.files import FileRange, SourceFile
from streamfmt.sources.formats import megatron
from streamfmt.sources.layouts.layout import SourceLayout, folder_of, read_json
from streamfmt.sources.media import ArrayHeader
from streamfmt.sources.reader import Context


def follow_mds(layout: SourceLayout, context: Context) -> None:
    """Keep one copy of each shard that an MDS index lists. mosaic's cache has it plain and compressed."""
    indexes = {}
    for index in layout.matching(r"index\.json"):
        with contextlib.suppress(LookupError, TypeError):  # another program's index.json
            entries = read_json(context.files, index, "shards")
            if entries and all(entry["format"] == "mds" for entry in entries):
                copies = [
                    [shard[key]["basename"] for key in ("raw_data", "zip_data") if shard[key]]
                    for shard in entries
                ]
                shards = indexes[folder_of(index)] = [layout.listed(index, *names) for names in copies]
                both = {layout.beside(index, name) for names in copies for name in names}
                layout.drop([index, *filter(None, both - set(shards))], None)
    layout.follow(indexes, "mds", "Files that index.json does not list")


def follow_litdata(layout: SourceLayout, context: Context) -> None:
    """Keep the chunks that a litdata index lists, each with that index attached."""
    indexes = {}
    for index in layout.matching(r"index\.json"):
        with contextlib.suppress(LookupError, TypeError):  # another program's index.json
            listed = [str(entry["filename"]) for entry in read_json(context.files, index, "chunks")]
            if listed and all(names.suffix(name) == ".bin" for name in listed):
                chunks = (layout.listed(index, name, needs_index=True) for name in listed)
                indexes[folder_of(index)] = [_with_index(chunk, index) for chunk in chunks]
                layout.drop([index], None)
    layout.follow(indexes, "litdata", "Files that index.json does not list")


def pair_megatron(layout: SourceLayout, context: Context) -> None:
    """Replace each .bin or .idx file of Megatron's by the .bin file, with its index attached."""
    pairs: dict[str, SourceFile] = {}
    found = [
        *layout.matching(r"[^/]+\.idx"),
        *(file for file in layout.matching(r"[^/]+\.bin") if file.named),
    ]
    for file in found or (layout.matching(r"[^/]+\.bin") if layout.format == "megatron" else ()):
        stem, extension = names.split_extension(file.basename)
        index = file if extension == ".idx" else context.files.beside(file, f"{stem}.idx")
        if index and _is_megatron_index(index, context):
            data = context.files.beside(file, f"{stem}.bin")
            if data is None:
                raise NotFoundError(
                    f"{index} is an index of Megatron's, and {stem}.bin is missing beside it."
                )
            pairs[index.path] = pairs[data.path] = _with_index(data, index)
    if pairs:
        layout.files = list(dict.fromkeys(pairs.get(file.path, file) for file in layout.files))
        layout.formats |= dict.fromkeys(pairs, "megatron")


def _is_megatron_index(file: SourceFile, context: Context) -> bool:
    head = context.files.read(file, FileRange(0, min(file.size, len(megatron.MAGIC))))
    return head == megatron.MAGIC


def find_flat_tokens(layout: SourceLayout, context: Context) -> None:
    """Mark .bin and .npy files as token ids if their names or dtype suggest it. They have no index."""
    if layout.format or layout.formats or context.options.split:
        return
    files = list(layout.matching(r"[^/]+\.(bin|npy)"))
    few = len(files) * 2 < sum(1 for file in layout.files if names.kind(file.name) not in (None, "text"))
    if not files or few or len({file.folder for file in files if not names.split_in(file.folder)}) > 1:
        return  # they describe other files, or lie in classes
    if all(_seems_tokens(file, context) for file in (files[0], files[len(files) // 2], files[-1])):
        layout.formats |= {file.path: "tokens" for file in files}
        other = "npy" if names.kind(files[0].name) else "files"
        context.note(f"{files[0]} is taken for token ids. If it holds something else, give --format {other}.")
    elif names.suffix(files[0].name) == ".bin" and len(files) == len(layout.files) and not files[0].folder:
        context.note("If these .bin files hold token ids, give --format tokens.")


def _seems_tokens(file: SourceFile, context: Context) -> bool:
    says_so = "token" in (file.name if file.named else f"{file.root.rpartition('/')[2]}/{file.name}").lower()
    if names.suffix(file.name) == ".bin":
        return says_so or bool(names.split_in(file.basename))
    with contextlib.suppress(InputError), open_content(context.files, file) as (stream, _):
        header = ArrayHeader.read(stream)
        if len(header.shape) == 1 and "label" not in file.basename.lower():
            return header.dtype.name in ("uint16", "uint32") or (says_so and header.dtype.kind in "iu")
    return False


def follow_img2dataset(layout: SourceLayout, context: Context) -> None:
    """Leave out the download logs that img2dataset writes beside each numbered shard."""
    folders = None
    for stats in layout.matching(r"\d+_stats\.json"):
        folders = folders or set(map(folder_of, layout.files))
        shard = stats.basename.removesuffix("_stats.json")
        if layout.beside(stats, f"{shard}.tar") or f"{folder_of(stats)}/{shard}" in folders:
            layout.add_trait("downloaded by img2dataset")
            layout.has_classes = False
    if not layout.has_classes:
        layout.drop(layout.matching(r"\d+(_stats\.json|\.parquet)"), "The logs of img2dataset's downloads")


def _with_index(file: SourceFile, index: SourceFile) -> SourceFile:
    return dataclasses.replace(file, attached=(("index", index),))
