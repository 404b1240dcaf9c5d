"""Joins to each image, sound or video the files of its stem: sidecars, and those in parallel folders."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import re
import shlex
from collections.abc import Sequence

from streamfmt.errors import OptionError
from streamfmt.sources import names
from streamfmt.sources.files import SourceFile
from streamfmt.sources.layouts.layout import SourceLayout, folder_of
from streamfmt.sources.layouts.leftovers import is_companion
from streamfmt.sources.reader import AmbiguousInputError, Context

_Attached = dict[SourceFile, dict[str, SourceFile]]  # the files that join each one, by their columns

_FORMATS = {"image": ("images",), "audio": ("audio",), "video": ("videos", "files")}
_RESERVED_COLUMNS = ("image", "audio", "data", "path")
_SIDECAR_COLUMNS = {"txt": "text"} | {name: f"{name}_file" for name in (*_RESERVED_COLUMNS, "label")}
_NEVER_SIDECARS = ("csv", "parquet", "arrow", "webdataset", "mds")
# Class folders may hold equal stems too, so only a folder's name suggests that it has partners.
_INPUT_FOLDER = re.compile(r"inputs?|noisy|lr|low|blur(ry|red)?|rgb|leftImg8bit", re.IGNORECASE)
_ROLE_SUFFIX = re.compile(r"[_.-](masks?|seg|segmentation|gt|labels?)$", re.IGNORECASE)
_MASK_ENDING = re.compile(r"[_.-](mask|seg|segmentation|gt)\.\w+$", re.IGNORECASE)


def join_by_stem(layout: SourceLayout, context: Context) -> None:
    """Attach to each leader the files that share its stem, and note the columns that they become.

    The leaders are the files of the commonest medium. Each of them becomes one sample.
    """
    media = collections.Counter(names.medium(file.name) for file in layout.files)
    del media[None]
    wanted = [medium for medium, _ in media.most_common() if layout.format in ("", *_FORMATS[str(medium)])]
    if not wanted and not context.options.pair:
        return
    leaders = [file for file in layout.files if not wanted or names.medium(file.name) == wanted[0]]
    attached: _Attached = collections.defaultdict(dict)
    folders = context.options.pair or ([] if context.options.labels else _parallel_folders(layout, leaders))
    if context.options.pair or (folders and names.is_media_folder(folders[0])):
        leaders = _join_folders(layout, leaders, folders, attached, context)
    elif folders:
        context.note(
            f"The files in {', '.join(folders)} have the same stems. If these folders are no classes, give "
            f"--pair {shlex.quote(','.join(folders))}."
        )
    if not attached and not layout.format:
        leaders = _join_masks(layout, leaders, attached, context)
    _join_sidecars(layout, leaders, attached)
    columns = collections.Counter(column for others in attached.values() for column in others)
    for column, count in columns.items():
        lacking = next((file for file in leaders if column not in attached.get(file, ())), None)
        gaps = (
            f" It is None for {len(leaders) - count:,} that have none, such as {lacking}." if lacking else ""
        )
        example = next(others[column] for others in attached.values() if column in others)
        context.note(
            f"Files such as {example} join the samples of their stems, as the column {column!r}.{gaps}"
        )
    if attached:
        joined = {file for others in attached.values() for file in others.values()}
        layout.files = [
            dataclasses.replace(file, attached=tuple(attached[file].items())) if file in attached else file
            for file in layout.files
            if file not in joined
        ]


def _join_masks(
    layout: SourceLayout, leaders: list[SourceFile], attached: _Attached, context: Context
) -> list[SourceFile]:
    """If most images have one such as a_mask.png beside them, attach those, and return the other images."""
    masks = {
        file.path[: -len(ending[0])]: file
        for file in leaders
        if (ending := _MASK_ENDING.search(file.name)) and names.kind(file.name) == "images"
    }
    stems = ((file, names.split_extension(file.path)[0]) for file in (leaders if masks else ()))
    pairs = {file: masks[stem] for file, stem in stems if stem in masks}
    if len(pairs) * 2 <= len(leaders) - len(masks) or not pairs:
        return leaders
    layout.add_trait("images beside their masks")
    context.note("Most images have a mask beside them. If those are samples too, give --format images.")
    for file, mask in pairs.items():
        attached[file]["mask"] = mask
    joined = set(pairs.values())
    return [file for file in leaders if file not in joined]


def _join_sidecars(layout: SourceLayout, leaders: list[SourceFile], attached: _Attached) -> None:
    """Attach each leader's sidecars. Those of a.jpg are a.txt, a.jpg.json, a.original.txt and the like."""
    others = [
        file
        for file in layout.files
        if not (names.medium(file.name) or names.kind(file.name) in _NEVER_SIDECARS or is_companion(file))
    ]
    stems: dict[str, list[SourceFile]] = {}
    for file in leaders if others else ():
        stems.setdefault(names.split_extension(file.path)[0], []).append(file)
    for file in others:
        stem, field = file.path, ""
        while stem not in stems and (extension := names.split_extension(stem)[1]):
            stem, field = stem[: -len(extension)], extension + field
        for leader in stems.get(stem, ()) if field else ():
            leader_extension = names.split_extension(leader.name)[1]
            column = field.removeprefix(f"{leader_extension}.").lstrip(".")
            if names.medium(f".{column.partition('.')[0]}"):
                continue  # a.png.txt does not describe a.jpg
            attached[leader].setdefault(_SIDECAR_COLUMNS.get(column, column), file)
            layout.add_trait("files with sidecars")


def _parallel_folders(layout: SourceLayout, leaders: list[SourceFile]) -> list[str]:
    """Return a folder such as images, and those beside it whose files mostly have the same stems."""
    folders = {file.folder for file in leaders}
    leading = (name for folder in sorted(folders) for name in folder.split("/"))
    lead = next(
        (name for name in leading if names.is_media_folder(name) or _INPUT_FOLDER.fullmatch(name)), None
    )
    if lead is None:
        return []
    above = {f"/{folder}/".partition(f"/{lead}/")[0] for folder in folders if lead in folder.split("/")}
    neighbours = {
        name
        for parts in (folder.split("/") for folder in {file.folder for file in layout.files})
        for depth, name in enumerate(parts)
        if name and name != lead and "/".join(["", *parts[:depth]]) in above and not names.as_split(name)
    }
    keys = {key for key, _ in _keyed(leaders, lead)} if neighbours else set()
    parallel = []
    for name in sorted(neighbours):
        fits = [key in keys or _ROLE_SUFFIX.sub("", key) in keys for key, _ in _keyed(layout.files, name)]
        if sum(fits) * 2 > len(fits):
            parallel.append(name)
    return [lead, *parallel] if parallel else []


def _join_folders(
    layout: SourceLayout,
    leaders: list[SourceFile],
    folders: Sequence[str],
    attached: _Attached,
    context: Context,
) -> list[SourceFile]:
    """Attach the files of the other folders to those of the first, and return the latter."""
    keyed = {name: _keyed(leaders if name == folders[0] else layout.files, name) for name in folders}
    if empty := [name for name, files in keyed.items() if not files]:
        raise OptionError(
            f"The input has no folder {empty[0]!r} with files to pair. Give --pair the names of folders."
        )
    keys: dict[str, list[SourceFile]] = {}
    for key, file in keyed.pop(folders[0]):
        keys.setdefault(key, []).append(file)
    reserved = (*_RESERVED_COLUMNS, "video") if layout.format == "videos" else _RESERVED_COLUMNS
    for name, files in keyed.items():
        column = re.sub(r"(?<=[^s])s$", "", name.lower())
        column = f"{name}_file" if column in reserved else column
        for key, file in files:
            for leader in keys.get(key) or keys.get(_ROLE_SUFFIX.sub("", key)) or ():
                if (other := attached[leader].setdefault(column, file)) is not file:
                    raise AmbiguousInputError(
                        f"Both {other} and {file} pair with {leader}. Leave one out with a glob."
                    )
    leaders = list(itertools.chain.from_iterable(keys.values()))
    paired = {*leaders, *(file for others in attached.values() for file in others.values())}
    leader_folders = set(map(folder_of, leaders))  # their sidecars are yet to be joined
    kept = (file for file in layout.files if file in paired or folder_of(file) in leader_folders)
    layout.keep(kept, f"Files with no partner in {folders[0]}/")
    layout.add_trait(f"the parallel folders {', '.join(folders)}")
    layout.has_classes = False
    if not context.options.pair:
        context.note(f"The folders {', '.join(folders)} are paired. If they are classes, give --labels top.")
    return leaders


def _keyed(files: Sequence[SourceFile], folder: str) -> list[tuple[str, SourceFile]]:
    """Return (key, file) for the files in folders of this name.

    The key is the file's path without that folder and without its extension, so partners have equal keys.
    """
    marker = f"/{folder.strip('/')}/"
    return [
        (names.split_extension(f"/{file.name}".replace(marker, "/", 1))[0], file)
        for file in files
        if marker in f"/{file.name}" and not is_companion(file)
    ]
