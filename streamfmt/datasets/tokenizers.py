"""Notices sources of one mixture whose token ids mean different things."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from streamfmt.datasets.mixture import Mixture
from streamfmt.writing.metadata import covers


def mixed_tokenizers(mixture: Mixture) -> Iterator[str]:
    """Yield a warning if the metadata of two sources that have weight name different tokenizers."""
    used = [
        (source, view.table.metadata["tokenizer"])
        for source, (view, share) in enumerate(zip(mixture.views, mixture.shares))
        if share and view.table.metadata.get("tokenizer") is not None
    ]
    others = [own for own in used[1:] if not covers("tokenizer", used[0][1], own[1])]
    if others:
        first, second = (_describe(mixture, *own) for own in (used[0], others[0]))
        yield (
            f"The mixture's sources have different tokenizers: {first}, but {second}. The same id may mean "
            "different tokens in them. Convert them with one --tokenize and --eos-token."
        )


def _describe(mixture: Mixture, source: int, tokenizer: Any) -> str:
    if isinstance(tokenizer, dict) and "name" in tokenizer:
        facts = [f"{key} {tokenizer[key]!r}" for key in ("vocab_size", "eos_token_id") if key in tokenizer]
        return f"source {mixture.label(source)!r} has {tokenizer['name']!r} ({', '.join(facts)})"
    return f"source {mixture.label(source)!r} has {tokenizer!r:.200}"
