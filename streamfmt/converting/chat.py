"""Turns a conversation into token ids, and labels that train on the assistant's turns alone."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from streamfmt.converting import tokens
from streamfmt.converting.chat_template import ChatTemplate
from streamfmt.converting.conversations import Conversation, find_conversation
from streamfmt.errors import InputError, OptionError, import_extra
from streamfmt.format.limits import MAX_NESTING
from streamfmt.sources.options import ReadOptions
from streamfmt.sources.reader import no_column

LABELS, IGNORED = "labels", -100
_OUTPUT_COLUMNS = (tokens.COLUMN, LABELS)

# A noncharacter of Unicode. Inside a special token's text it prevents the match, and is then normalized away.
_BREAK = "\ufdd1"
_WORD = re.compile(r"[A-Za-z0-9]{3,}")
_RECORDS_CHECKED = 10_000


class ChatTokenizer(tokens.Tokenizer):
    """Replaces a sample's conversation by `tokens`, as `apply_chat_template` gives them, and `labels`."""

    def __init__(self, options: ReadOptions, note: Callable[[str], None]) -> None:
        super().__init__(options, note)
        name = str(options.tokenize)
        tokenizer = _load(name, self._path)
        self._tokenizer = tokenizer.backend_tokenizer  # which has the tokens that the configuration adds
        self._special = tokens.special_token_pattern(self._tokenizer)
        self._dtype = np.promote_types(self._dtype, np.min_scalar_type(max(tokenizer.get_vocab().values())))
        if getattr(tokenizer, "sanitize_control_tokens", False):  # the model's makers ask for it
            self._options = dataclasses.replace(options, split_special_tokens=True)
        try:
            self._template = ChatTemplate(tokenizer, note)
        except InputError as error:
            raise OptionError(
                f"The chat template of {name} fails on a plain question and answer "
                f"({error.__cause__ or error}). "
                "Give --tokenize a folder with a working chat_template.jinja."
            ) from error
        self._splitting_template: ChatTemplate | None = None

    def __call__(self, sample: Any) -> dict[str, Any]:
        text_column, wanted = self._options.text_column, self._options.columns
        if not isinstance(sample, dict):
            sample = {text_column or "messages": sample}
        chat = find_conversation(sample, text_column)
        others = {name: value for name, value in sample.items() if name not in chat.columns}
        if wanted:
            others = {name: sample[name] for name in wanted if name in sample and name not in _OUTPUT_COLUMNS}
        if clash := others.keys() & _OUTPUT_COLUMNS:
            raise InputError(
                f"it already has a column {min(clash)!r}. To replace it, give --columns tokens,labels."
            )

        template, spelled = self._template, False

        def break_special_tokens(text: str) -> str:
            nonlocal spelled
            self._note_special(text)
            if not self._options.split_special_tokens:
                return text
            text, count = self._special.subn(lambda token: token[0][0] + _BREAK + token[0][1:], text)
            spelled = spelled or bool(count)
            return text

        chat = dataclasses.replace(
            chat,
            messages=_map_texts(chat.messages, break_special_tokens),
            tools=_map_texts(chat.tools, break_special_tokens),
        )
        if spelled:
            if self._splitting_template is None:
                self._splitting_template = ChatTemplate(_ignoring_breaks(template.tokenizer), self._note)
            template = self._splitting_template
        try:
            text, ids, mask = template.encode(chat)
        except InputError:
            raise
        except TypeError as error:  # how the library refuses a lone surrogate
            raise InputError(f"its text is not valid Unicode ({error}).") from error
        except Exception as error:  # the library raises the base class itself
            raise InputError(f"it cannot be tokenized ({error}).") from error
        if not mask.any():
            raise InputError("the chat template writes nothing for the assistant's turns.")
        for omission in _omissions(chat, text):
            self._note(f"The chat template {omission}.")
        labels = np.where(mask, ids, IGNORED).astype(np.int32)
        return {tokens.COLUMN: np.array(ids, self._dtype), LABELS: labels, **others}

    def check_columns(self, records: Iterable[Any]) -> None:
        """Refuse a name in --columns that none of the first records has."""
        wanted, seen = self._options.columns or [], dict.fromkeys(_OUTPUT_COLUMNS)
        for record in itertools.islice(records, _RECORDS_CHECKED):
            seen |= dict.fromkeys(record if isinstance(record, dict) else ())
            if seen.keys() >= set(wanted):
                return
        raise no_column(next(name for name in wanted if name not in seen), seen, "--columns")


def _load(name: str, path: Path) -> Any:
    """Return transformers' own tokenizer, since its class may differ from what tokenizer.json alone says."""
    import_extra("jinja2", "chat", "--chat")
    library = import_extra("transformers", "chat", "--chat")
    local = os.path.exists(os.path.expanduser(name))
    files = {"tokenizer_file": str(path)} if local else {}
    try:
        tokenizer = library.AutoTokenizer.from_pretrained(
            path.parent if local else name, trust_remote_code=False, **files
        )
    except Exception as error:  # the library's errors share no base class
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        raise OptionError(
            f"transformers cannot load the tokenizer {name} ({cause}). Give --tokenize a name on the Hub, "
            "or a folder that save_pretrained wrote."
        ) from error
    if not tokenizer.chat_template:
        raise OptionError(
            f"The tokenizer {name} has no chat template. Give --tokenize that of an instruction-tuned "
            "model, or a folder with a chat_template.jinja beside the tokenizer.json."
        )
    return tokenizer


def _ignoring_breaks(tokenizer: Any) -> Any:
    """Return a copy of a tokenizer that reads a special token with a break in it as plain text."""
    from tokenizers import AddedToken, normalizers

    tokenizer = copy.deepcopy(tokenizer)
    backend = tokenizer.backend_tokenizer
    # Tokens that are matched after normalizing would be whole again by then.
    for token in backend.get_added_tokens_decoder().values():
        if token.special and token.normalized:
            edges = {"lstrip": token.lstrip, "rstrip": token.rstrip, "single_word": token.single_word}
            backend.add_special_tokens([AddedToken(token.content, normalized=False, special=True, **edges)])
    steps = [normalizers.Replace(_BREAK, ""), *([] if backend.normalizer is None else [backend.normalizer])]
    backend.normalizer = normalizers.Sequence(steps)
    return tokenizer


def _map_texts(value: Any, fn: Callable[[str], str], depth: int = 0) -> Any:
    """Return JSON data with `fn` applied to each text in it, and with lists for the arrays of --arrays."""
    if depth > MAX_NESTING:
        raise InputError(f"it is nested more than {MAX_NESTING} levels deep.")
    if isinstance(value, dict):
        return {key: _map_texts(item, fn, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(item, fn, depth + 1) for item in value]
    if isinstance(value, np.ndarray):
        return value.tolist()
    return fn(value) if isinstance(value, str) else value


def _omissions(chat: Conversation, text: str) -> Iterator[str]:
    """Yield the ways in which the rendered text lacks something of the conversation."""
    if chat.tools and _is_missing(_function(chat.tools[0]).get("name"), text):
        yield "has no place for the column 'tools', which is left out"
    for message in chat.messages:
        # An answer may rightly lose its reasoning.
        if message["role"] != "assistant" and _is_missing(message.get("content"), text):
            yield f"has no place for some {message['role']} turns, which are left out"
        calls = message.get("tool_calls")
        for call in map(_function, calls if isinstance(calls, list) else ()):
            arguments = call.get("arguments")
            if _is_missing(call.get("name"), text):
                yield "has no place for tool calls, which are left out"
            elif isinstance(arguments, str) and json.dumps(arguments, ensure_ascii=False) in text:
                yield "quotes a tool call's arguments, since they are JSON text. Store them as objects"


def _function(tool: Any) -> dict[str, Any]:
    """Return the function of a tool or a call, which may or may not be wrapped."""
    function = (tool.get("function") or tool) if isinstance(tool, dict) else None
    return function if isinstance(function, dict) else {}


def _is_missing(part: Any, text: str) -> bool:
    """Say if `text` surely lacks `part`, which a template may have trimmed or escaped."""
    return isinstance(part, str) and not all(word in text for word in _WORD.findall(part[:200]))
