"""What Hugging Face's `datasets` saves and caches, and the repositories of its Hub."""

from __future__ import annotations

import itertools
import re
import shlex
from collections.abc import Iterator
from typing import Any

from streamfmt.sources import names
from streamfmt.sources.layouts.layout import SourceLayout, folder_of, read_json
from streamfmt.sources.layouts.manifests import METADATA
from streamfmt.sources.reader import Context
from streamfmt.sources.subsets import split_of

_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?\s*---\r?\n(.*?)\n---", re.DOTALL)
_MOST_CARD_BYTES = 4 << 20
_MOST_PATTERNS = 10_000  # by YAML's aliases, a small card can list any number


def follow_saved(layout: SourceLayout, context: Context) -> None:
    """Keep the files that `save_to_disk` lists. Earlier saves, `map` and `shuffle` leave others."""
    indexes, read = {}, []
    for state in layout.matching(r"state\.json"):
        if isinstance(entries := read_json(context.files, state, "_data_files"), list):
            layout.add_trait("saved by Hugging Face's datasets")
            indexes[folder_of(state)] = [layout.listed(state, str(entry["filename"])) for entry in entries]
            read += [state, layout.beside(state, "dataset_info.json") or state]
    for index in layout.matching(r"dataset_dict\.json"):
        if isinstance(splits := read_json(context.files, index, "splits"), list):
            read.append(index)
            saved = {
                split: indexes.pop(folder_of(layout.listed(index, f"{split}/state.json")), [])
                for split in splits
            }
            stale = [folder for folder in indexes if folder.rpartition("/")[0] == folder_of(index)]
            indexes = {folder: files for folder, files in indexes.items() if folder not in stale}
            indexes[folder_of(index)] = [file for files in saved.values() for file in files]
            layout.subsets |= {file.path: (split,) for split, files in saved.items() for file in files}
    layout.drop(read, None)
    layout.follow(indexes, "arrow", "Files that state.json or dataset_dict.json does not list")
    results = layout.matching(r"cache-[0-9a-f]{16}\w*\.arrow")
    layout.drop((file for file in results if not file.named), "Results that `datasets` has cached")


def follow_hub_cache(layout: SourceLayout, context: Context) -> None:
    """Keep the snapshot of the main revision. The Hub's cache also has blobs/, and other revisions."""
    for ref in layout.matching("refs/main"):
        repository = ref.path.removesuffix("refs/main")
        snapshot = f"{repository}snapshots/{context.files.read(ref).decode(errors='replace').strip()}/"
        if any(file.path.startswith(snapshot) for file in layout.files):
            layout.add_trait("the Hub's cache of a repository")
            layout.drop([ref], None)
            layout.drop((file for file in layout.files if file.path.startswith(f"{repository}blobs/")), None)
            kept = (
                file
                for file in layout.files
                if file.path.startswith(snapshot) or not file.path.startswith(repository)
            )
            layout.keep(kept, "Files of other revisions than main")


def follow_card(layout: SourceLayout, context: Context) -> None:
    """Keep the files that a repository's README.md lists for the chosen configuration, with their splits."""
    for card in layout.matching(r"README\.md"):
        if card.size > _MOST_CARD_BYTES:
            continue
        patterns, default = _read_card(context.files.read(card))
        folder = f"{folder_of(card)}/"
        inside = [file.path for file in layout.files if patterns and file.path.startswith(folder)]
        configs: dict[str, dict[str, tuple[str, ...]]] = {}
        for config, split, pattern in patterns:
            matches = _compile_glob(pattern).match
            for path in inside:
                if path != card.path and matches(path.removeprefix(folder)):
                    file_split = split or split_of(path.removeprefix(folder)) or ""
                    configs.setdefault(config, {})[path] = (file_split, config)
        if not configs:
            continue
        layout.add_trait("a repository of the Hugging Face Hub")
        wanted = [word for word in (context.options.subset or "").split("/") if word in configs]
        chosen = wanted[:1] or ([default] if default in configs else list(configs))
        if not wanted and len(configs) > 1:
            taken = "All are joined" if len(chosen) > 1 else f"{default!r} is taken"
            context.note(
                f"{card} lists the configurations {list(configs)!r:.200}. {taken}. To choose, give --subset "
                f"{shlex.quote(next(name for name in configs if name != default))}."
            )
        listed = {path: subsets for config in chosen for path, subsets in configs[config].items()}
        layout.subsets |= listed
        layout.drop([card], None)
        # A card may list either media or the metadata that names them, and means both.
        has_media = any(names.medium(path) or METADATA.search(path) for path in listed)
        kept = (
            file
            for file in layout.files
            if file.path in listed
            or not file.path.startswith(folder)
            or (has_media and (METADATA.search(file.path) or _is_unlisted(file.path, configs)))
        )
        layout.keep(kept, "Files that README.md does not list for this configuration")


def _compile_glob(pattern: str) -> re.Pattern[str]:
    from fsspec.utils import glob_translate

    return re.compile(glob_translate(pattern.removeprefix("./")))


def _is_unlisted(path: str, configs: dict[str, dict[str, tuple[str, ...]]]) -> bool:
    return not any(path in listed for listed in configs.values())


def _read_card(card: bytes) -> tuple[list[tuple[str, str, str]], str]:
    """Return the configuration, split and glob of each set of files, and the default configuration."""
    import yaml  # slow to import, like fsspec, and few sources have a card

    front = _FRONT_MATTER.match(card)
    try:
        configs = yaml.load(front[1], yaml.BaseLoader)["configs"] if front else []
        patterns = ((str(config["config_name"]), *pair) for config in configs for pair in _patterns(config))
        marked = (str(config["config_name"]) for config in configs if config.get("default") == "true")
        return list(itertools.islice(patterns, _MOST_PATTERNS)), next(marked, "default")
    except (yaml.YAMLError, LookupError, TypeError, AttributeError, RecursionError):
        return [], ""


def _patterns(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    folder = config["data_dir"].rstrip("/") + "/" if "data_dir" in config else ""
    entries = config.get("data_files", "**")
    for entry in entries if isinstance(entries, list) else [entries]:
        split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("", entry)
        for path in paths if isinstance(paths, list) else [paths]:
            yield str(split), folder + path
