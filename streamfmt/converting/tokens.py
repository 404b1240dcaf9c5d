"""Turns a column of text into token ids with a Hugging Face tokenizer."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from streamfmt.errors import InputError, NotFoundError, OptionError, import_extra
from streamfmt.options import suggest
from streamfmt.sources.options import ReadOptions

COLUMN = "tokens"

_USUAL_EOS_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


class Tokenizer:
    """Replaces a sample's text by its tokens, which end with the end-of-text token."""

    def __init__(self, options: ReadOptions, note: Callable[[str], None]) -> None:
        name, eos_token = str(options.tokenize), options.eos_token
        self._options, self._note = options, note
        self._path = _locate(name)
        self._tokenizer, declared_eos = _load(self._path)
        self._special = special_token_pattern(self._tokenizer)
        self._noted_special = False
        # A tokenizer that was saved for a model may cut or pad to that model's length.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        vocabulary: dict[str, int] = self._tokenizer.get_vocab(with_added_tokens=True)
        end = eos_token or next(
            (token for token in (declared_eos, *_USUAL_EOS_TOKENS) if token in vocabulary), None
        )
        if end is None:
            raise OptionError(
                f"The tokenizer {name} has no known end-of-text token. Name one with --eos-token."
            )
        if end not in vocabulary:
            raise OptionError(f"--eos-token {end!r} is not a token of {name}.{suggest(end, vocabulary)}")
        self._eos_id = vocabulary[end]
        self._dtype = np.min_scalar_type(max(vocabulary.values()))
        #: What a reader of the dataset needs to know, and what tells this tokenizer from another.
        self.metadata = {
            "name": os.path.basename(os.path.abspath(name)) if os.path.exists(name) else name,
            "vocab_size": max(vocabulary.values()) + 1,
            "eos_token_id": self._eos_id,
            "digest": xxhash.xxh3_64_hexdigest(ascii((sorted(vocabulary.items()), end)).encode()),
        }

    def __call__(self, sample: Any) -> dict[str, Any]:
        column = self._options.text_column or "text"
        if isinstance(sample, str):
            sample = {column: sample}
        if not isinstance(sample, dict) or column not in sample:
            texts = (
                [key for key in sample if isinstance(sample[key], str)] if isinstance(sample, dict) else []
            )
            hint = f", such as {max(texts, key=lambda key: len(sample[key]))!r}" if texts else ""
            raise InputError(
                f"it has no column {column!r} to tokenize. Name the text with --text-column{hint}. "
                "For conversations, give --chat."
            )
        if not isinstance(text := sample[column], str):
            raise InputError(
                f"column {column!r} holds {type(text).__name__}, and only text can be tokenized."
            )
        if COLUMN in sample and column != COLUMN:
            raise InputError(f"it already has a column {COLUMN!r}. Leave that out with --columns.")
        self._note_special(text)
        # Set at each call, since a tokenizer loses it on the way to a worker.
        self._tokenizer.encode_special_tokens = self._options.split_special_tokens
        try:
            ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        except Exception as error:  # the library raises the base class itself
            raise InputError(f"column {column!r} cannot be tokenized ({error}).") from error
        ids.append(self._eos_id)
        tokens = np.array(ids, self._dtype)
        return dict((COLUMN, tokens) if key == column else (key, value) for key, value in sample.items())

    def _note_special(self, text: str) -> None:
        """Note the first text that spells a special token, unless --split-special-tokens was given."""
        if self._noted_special or self._options.split_special_tokens:
            return
        if found := self._special.search(text):
            self._noted_special = True
            self._note(
                f"Text that spells a special token, such as {found[0]}, is stored as that token. To keep it "
                "as text, give --split-special-tokens."
            )


def special_token_pattern(tokenizer: Any) -> re.Pattern[str]:
    """Return a pattern that finds the special tokens of a `tokenizers.Tokenizer` in text."""
    added = tokenizer.get_added_tokens_decoder().values()
    special = sorted((token.content for token in added if token.special), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, special)) or "(?!)")


def _locate(name: str) -> Path:
    """Return the tokenizer.json that --tokenize names, which is downloaded if it is on the Hub."""
    import_extra("tokenizers", "tokenizers", "--tokenize")
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        path /= "tokenizer.json"
    elif not path.exists() and _HUB_NAME.fullmatch(name) and path.suffix.lower() != ".json":
        path = _download(name)
    if not path.is_file():
        raise NotFoundError(f"{path} does not exist. Give --tokenize a tokenizer.json, or a name on the Hub.")
    return path


def _load(path: Path) -> tuple[Any, str | None]:
    """Return the tokenizer, and the end-of-text token that the configuration beside it names."""
    import tokenizers

    try:
        tokenizer = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the library raises the base class itself
        raise OptionError(f"{path} is not a tokenizer.json of the tokenizers library ({error}).") from error
    try:
        end = json.loads(path.with_name("tokenizer_config.json").read_bytes())["eos_token"]
        return tokenizer, end["content"] if isinstance(end, dict) else end
    except (OSError, ValueError, LookupError, TypeError):
        return tokenizer, None


def _download(name: str) -> Path:
    hub = import_extra("huggingface_hub", "tokenizers", "--tokenize")
    try:
        path = Path(hub.hf_hub_download(name, "tokenizer.json"))
    except Exception as error:  # the hub's errors share no base class
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        raise NotFoundError(
            f"The tokenizer {name} is no local file, and could not be fetched from the Hugging Face Hub "
            f"({cause}). Check the name, or give the path of a tokenizer.json."
        ) from error
    with contextlib.suppress(OSError, ValueError):  # not every tokenizer has one
        hub.hf_hub_download(name, "tokenizer_config.json")
    return path
