"""Adds the vectors that are not there yet: `python -m spec.vectors.tools.generate [FOLDER]`.

It never overwrites one. A committed vector is what an earlier release wrote, which every later one must read.
"""

from __future__ import annotations

import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import streamfmt as sf
from spec.vectors.tools import damaged, valid
from spec.vectors.tools.notation import notate

VECTORS = Path(__file__).parents[1]

#: For each saved state: its sources, and the mixture's and the loader's options.
_STATES: dict[str, dict[str, Any]] = {
    "dataset": {
        "sources": ["numbers"],
        "mixture": None,
        "loader": {"shuffle": True, "seed": 7, "shuffle_blocks": 4},
    },
    "mixture": {
        "sources": ["numbers", "letters"],
        "mixture": {"weights": [0.25, 0.75], "epoch_size": 60},
        "loader": {"shuffle": True, "seed": 11},
    },
}


def open_loader(vectors: Path, state: dict[str, Any], batch_size: int) -> sf.StreamingDataLoader:
    """Return the loader that a state's file describes. Its batches are lists of samples."""
    sources = [sf.StreamingDataset(vectors / "valid" / name) for name in state["sources"]]
    dataset = sf.CombinedStreamingDataset(sources, **state["mixture"]) if state["mixture"] else sources[0]
    return sf.StreamingDataLoader(dataset, batch_size=batch_size, collate_fn=list, **state["loader"])


def _make_valid(case: valid.Case, folder: Path) -> dict[str, Any]:
    versions: list[dict[str, Any]] = []
    for samples, options in case.commits:
        valid.write(folder, samples, options)
        root = json.loads((folder / "index.json").read_bytes())
        base = versions[-1] if options.get("mode") == "append" else {"metadata": {}, "samples": []}
        # What is expected comes from what went in, not from reading it back.
        versions.append(
            {
                "version": len(versions) + 1,
                "fingerprint": root["fingerprint"],
                "metadata": base["metadata"] | options.get("metadata", {}),
                "samples": base["samples"] + list(map(notate, samples)),
            }
        )
    case.change(folder)
    return {"about": case.about, "versions": versions}


def _make_damaged(case: damaged.Damage, folder: Path) -> dict[str, Any]:
    valid.write(folder, *case.commit)
    before = list(folder.glob(case.file)) if case.file else []
    case.change(folder)
    file = [*folder.glob(case.file), *before][0].relative_to(folder).as_posix() if case.file else None
    return {"about": case.about, "error": case.error, "file": file}


def _make_state(vectors: Path, described: dict[str, Any], folder: Path) -> dict[str, Any]:
    loader = open_loader(vectors, described, 5)
    loader.set_epoch(1)
    rest = []
    for step, batch in enumerate(loader):
        if step == 6:
            state = loader.state_dict()
        rest += batch if step > 6 else []
    following = [sample for batch in loader for sample in batch]
    return {**described, "state": state, "rest_of_epoch": rest, "next_epoch": following}


def _dump(value: Any, depth: int = 0) -> str:
    """Return JSON with one field, or one sample, on a line."""
    pad = "\n" + " " * depth
    if isinstance(value, dict) and depth in (0, 2):
        fields = (f"{pad} {json.dumps(key)}: {_dump(item, depth + 1)}" for key, item in value.items())
        return "{" + ",".join(fields) + pad + "}"
    if isinstance(value, list) and any(isinstance(item, dict) for item in value) and depth in (1, 3):
        return "[" + ",".join(f"{pad} {_dump(item, depth + 1)}" for item in value) + pad + "]"
    return json.dumps(value)


def generate(vectors: Path) -> list[str]:
    """Make the vectors that `vectors` lacks, and return their names."""
    makers: dict[str, Callable[[Path], dict[str, Any]]] = {
        **{f"valid/{name}": partial(_make_valid, case) for name, case in valid.cases().items()},
        **{f"damaged/{name}": partial(_make_damaged, case) for name, case in damaged.cases().items()},
        **{f"states/{name}": partial(_make_state, vectors, own) for name, own in _STATES.items()},
    }
    made = []
    for name, make in makers.items():
        folder, expected = vectors / name, vectors / f"{name}.json"
        if folder.exists() or expected.exists():
            continue
        with tempfile.TemporaryDirectory() as scratch:
            text = _dump(make(draft := Path(scratch, "dataset")))
            folder.parent.mkdir(parents=True, exist_ok=True)
            if draft.exists():
                shutil.copytree(draft, folder)
        expected.write_text(text + "\n", newline="\n")
        made.append(name)
    return made


if __name__ == "__main__":
    added = generate(Path(sys.argv[1]) if sys.argv[1:] else VECTORS)
    print(
        "\n".join(added) or "Every vector is there, and none is ever overwritten. Give a new case a new name."
    )
