"""The tables that Spark, Hive, Delta Lake and Iceberg leave, in which not every file is live."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from streamfmt.errors import InputError, import_extra
from streamfmt.sources import names
from streamfmt.sources.files import SourceFile
from streamfmt.sources.formats.partitions import folder_values
from streamfmt.sources.layouts.layout import SourceLayout, folder_of
from streamfmt.sources.reader import Context

_EXPORT = "Write its rows to new Parquet files with its own library, and convert those."
_PRIVATE = re.compile(r"(?:^|/)_[^/=]*(?:/|$)")


def follow_delta(layout: SourceLayout, context: Context) -> None:
    """Replay each Delta table's log. The files of deleted and replaced rows stay until a vacuum."""
    found = layout.matching(r"_delta_log/[^/]+")
    logs = {folder_of(file).removesuffix("/_delta_log"): file for file in found}
    indexes = {}
    for table, file in logs.items():
        layout.add_trait("a Delta table")
        log = context.files.in_folder(file.root, file.folder)  # a glob may have found only a part
        try:
            indexes[table] = _live_files(layout, log, context)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"The Delta table {table} cannot be read: {error}. {_EXPORT}") from error
    layout.drop(layout.matching(r"_delta_log/.+"), None)
    layout.follow(indexes, "parquet", "Files that the Delta log does not list as live")
    roots = {file.root for file in layout.matching(r"part-[^/]*\.parquet") if file.local}
    for root in sorted(roots - logs.keys()):
        if context.files.in_folder(root, "_delta_log"):
            context.note(
                f"{root} is a Delta table, whose files may hold deleted rows. Give the folder itself."
            )


def _live_files(layout: SourceLayout, log: list[SourceFile], context: Context) -> list[SourceFile]:
    live: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    for action in _actions(log, context):
        if action.get("sidecar"):
            raise ValueError("its checkpoint has sidecar files")
        if action.get("metaData"):
            settings = dict(action["metaData"].get("configuration") or {})
        # A commit that adds a deletion vector also removes the same path without one.
        removed = action.get("remove")
        if removed and live.get(removed["path"], {}).get("deletionVector") == removed.get("deletionVector"):
            live.pop(removed["path"], None)
        if added := action.get("add"):
            live[added["path"]] = added
    if settings.get("delta.columnMapping.mode", "none") != "none":
        raise ValueError("it maps its columns to other names")
    files = []
    for path, added in sorted(live.items()):
        if added.get("deletionVector"):
            raise ValueError("it has deletion vectors")
        file = layout.listed(log[0], f"../{unquote(path)}")
        files.append(file)
        if dict(added.get("partitionValues") or {}).keys() - folder_values(file).keys():
            raise ValueError("its folders are not named for its partitions")
    return files


def _actions(log: list[SourceFile], context: Context) -> Iterator[dict[str, Any]]:
    """Yield the actions of a Delta log's newest complete checkpoint, and of every commit since."""
    commits = {int(file.basename[:20]): file for file in log if re.fullmatch(r"\d{20}\.json", file.basename)}
    checkpoints: dict[tuple[int, int], list[SourceFile]] = {}
    for file in log:
        if name := re.fullmatch(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet", file.basename):
            checkpoints.setdefault((int(name[1]), int(name[2] or 1)), []).append(file)
    start = max((key for key, parts in checkpoints.items() if len(parts) == key[1]), default=(-1, 0))
    for part in checkpoints.get(start, ()):
        parquet = import_extra("pyarrow.parquet", "arrow", "Reading a Delta table")
        with context.files.open(part) as stream:
            for batch in parquet.ParquetFile(stream).iter_batches(1024):
                yield from (action | {"remove": None} for action in batch.to_pylist())
    for version in range(start[0] + 1, max([*commits, 0]) + 1):
        if version not in commits:
            raise ValueError(f"its log lacks version {version}")
        yield from map(json.loads, filter(bytes.strip, context.files.read(commits[version]).splitlines()))


def refuse_iceberg(layout: SourceLayout, context: Context) -> None:
    for file in layout.matching(r"metadata/[^/]*\.metadata\.json"):
        table = folder_of(file).removesuffix("/metadata")
        raise InputError(f"{table} is an Iceberg table, whose files may hold deleted rows. {_EXPORT}")


def follow_spark(layout: SourceLayout, context: Context) -> None:
    """Leave out what Spark and Hive would: names that start with "_", and a stream's uncommitted files."""
    if not any(layout.matching(r"_SUCCESS|part-\d{5}[^/]*|[^/]*\.parquet")):
        return
    private = [file for file in layout.files if not file.named and _PRIVATE.search(file.name)]
    if len(private) == len(layout.files) or any(names.medium(file.name) for file in private):
        return
    if private or any(map(folder_values, layout.files)):
        layout.add_trait("a table as Spark or Hive writes it")
    layout.drop((file for file in private if not file.size), None)
    layout.drop(private, 'Files whose name or folder starts with "_"')
    logs = list(layout.matching(r"_spark_metadata/\d+(\.compact)?"))
    committed = {
        name for log in logs for name in re.findall(rb'"path":"[^"]*/([^"/]+)"', context.files.read(log))
    }
    if stream_folders := tuple({folder_of(log).removesuffix("_spark_metadata") for log in logs}):
        layout.drop(
            (
                file
                for file in layout.files
                if file.path.startswith(stream_folders) and file.basename.encode() not in committed
            ),
            "Files that the log of Spark's stream does not list",
        )
