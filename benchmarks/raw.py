"""Builds the workloads' raw files from Debian's data packages."""

from __future__ import annotations

import gzip
import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import workloads

PACKAGES = "dataset-fashion-mnist dict-gcide mate-backgrounds"
FASHION = Path("/usr/share/datasets/fashion-mnist")
DICTIONARY = Path("/usr/share/dictd/gcide.dict.dz")
PHOTOS = Path("/usr/share/backgrounds/mate/nature")
TOKENIZER = "openai-community/gpt2"
SHIFTS = [(0, 0), (0, 1), (1, 0), (0, -1), (-1, 0)]
JSONL_FILES = 64


def build(folder: Path, scale: float) -> None:
    """Make whatever is missing in `folder`, at `scale` times the full size."""
    for step in (_arrays, _text, _tokens, _jpeg):
        done = folder / f"{step.__name__[1:]}.done"
        if done.exists():
            continue
        if not (FASHION.exists() and DICTIONARY.exists() and PHOTOS.exists()):
            raise SystemExit(f"The raw data is missing. Run: apt-get install {PACKAGES}")
        folder.mkdir(parents=True, exist_ok=True)
        step(folder, scale)
        done.touch()


def _idx(name: str, header: int) -> NDArray[np.uint8]:
    return np.frombuffer(gzip.decompress((FASHION / name).read_bytes()), np.uint8, offset=header)


def _arrays(folder: Path, scale: float) -> None:
    count = round(60_000 * scale)
    images = _idx("train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)[:count]
    labels = _idx("train-labels-idx1-ubyte.gz", 8)[:count]
    shifted = np.concatenate([np.roll(images, shift, axis=(1, 2)) for shift in SHIFTS])
    np.save(folder / "images.npy", shifted)
    np.save(folder / "labels.npy", np.tile(labels, len(SHIFTS)))

    # The numeric table: the sums of 20 pixel rows and the means of 19 pixel columns of each image.
    some = shifted[: 2 * count]
    columns: dict[str, Any] = {f"sum{i}": some[:, i + 4].sum(axis=1, dtype=np.int64) for i in range(20)}
    columns |= {f"mean{i}": some[:, :, i + 4].mean(axis=1) for i in range(19)}
    np.savez(folder / "wide.npz", **columns)


def _text(folder: Path, scale: float) -> None:
    paragraphs = gzip.decompress(DICTIONARY.read_bytes()).decode(errors="replace").split("\n\n")
    texts = ["\n\n".join(paragraphs[i : i + 3]) for i in range(0, len(paragraphs), 3)]
    (folder / "texts.json").write_text(json.dumps(texts[: round(len(texts) * scale)]))

    lines = [json.dumps(sample) + "\n" for sample in workloads.samples("text", folder)]
    (folder / "jsonl").mkdir(exist_ok=True)
    for part in range(JSONL_FILES):
        start, stop = (len(lines) * edge // JSONL_FILES for edge in (part, part + 1))
        (folder / "jsonl" / f"{part:03}.jsonl").write_text("".join(lines[start:stop]))


def _tokens(folder: Path, scale: float) -> None:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(TOKENIZER)
    end = tokenizer.token_to_id("<|endoftext|>")
    texts = json.loads((folder / "texts.json").read_text())
    documents = [
        np.array([*encoding.ids, end], np.uint16)
        for start in range(0, len(texts), 4096)
        for encoding in tokenizer.encode_batch_fast(texts[start : start + 4096])
    ]
    np.save(folder / "tokens.npy", np.tile(np.concatenate(documents), workloads.TOKEN_PASSES))
    np.save(
        folder / "lengths.npy", np.tile([len(document) for document in documents], workloads.TOKEN_PASSES)
    )


def _jpeg(folder: Path, scale: float) -> None:
    from PIL import Image

    photos = [Image.open(path).convert("RGB") for path in sorted(PHOTOS.glob("*.jpg"))]
    random = np.random.default_rng(0)
    (folder / "jpeg").mkdir(exist_ok=True)
    for i in range(round(8_000 * scale)):
        photo = photos[i % len(photos)]
        left, top = random.integers([photo.width - 640, photo.height - 480]).tolist()
        photo.crop((left, top, left + 640, top + 480)).save(folder / "jpeg" / f"{i:05}.jpg", quality=95)
