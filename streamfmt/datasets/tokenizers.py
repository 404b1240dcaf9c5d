"""Warns when a mixture's sources were tokenized differently."""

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
    if not used:
        return
    first_source, first_tokenizer = used[0]
    for source, tokenizer in used[1:]:
        if not covers("tokenizer", first_tokenizer, tokenizer):
            first = _describe(mixture, first_source, first_tokenizer)
            second = _describe(mixture, source, tokenizer)
            yield (
                f"The mixture's sources have different tokenizers: {first}, but {second}. The same id may "
                "mean different tokens in them. Convert them with one --tokenize and --eos-token."
            )
            return


def _describe(mixture: Mixture, source: int, tokenizer: Any) -> str:
    if isinstance(tokenizer, dict) and "name" in tokenizer:
        facts = [f"{key} {tokenizer[key]!r}" for key in ("vocab_size", "eos_token_id") if key in tokenizer]
        return f"source {mixture.label(source)!r} has {tokenizer['name']!r} ({', '.join(facts)})"
    return f"source {mixture.label(source)!r} has {tokenizer!r:.200}"
