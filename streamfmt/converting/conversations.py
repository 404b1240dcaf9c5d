"""Finds the conversation in a record of the `messages`, ShareGPT or prompt/completion layout."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from streamfmt.errors import InputError

Message = dict[str, Any]

#: The columns whose cells in a CSV file are text, even if they look like numbers.
TEXT_COLUMNS = [
    spell(name) for name in ("prompt", "completion", "system") for spell in (str.lower, str.title, str.upper)
]

_COLUMNS = ("messages", "conversations", "conversation")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **{"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"},
    **{"function_call": "assistant", "observation": "tool", "function": "tool"},
}


@dataclass(frozen=True)
class Conversation:
    """What a chat template takes."""

    messages: list[Message]
    tools: list[Any] | None
    #: The indices of the assistant's messages that are trained on.
    trained: list[int]
    #: The record's columns that it came from.
    columns: list[str]


def find_conversation(record: dict[str, Any], named: str | None) -> Conversation:
    """Return a record's conversation, from the column `named` if that is given, or raise InputError."""
    # A spreadsheet's header may be "Prompt". Where both are there, the name in lower case wins.
    original_names = {str(name).lower(): name for name in record} | {name: name for name in record}
    given, record = list(record), {name: record[original] for name, original in original_names.items()}
    # Parquet gives None for what a row lacks, and CSV an empty text.
    present = {name for name, value in record.items() if value is not None and not _is_empty_text(value)}
    column = next((name for name in ([named] if named else _COLUMNS) if name in present), None)
    if column:
        columns, context, turns = [column], [], _decoded(record[column])
    elif not named and {"prompt", "completion"} <= present:
        columns = ["prompt", "completion"]
        context, turns = _turns(record["prompt"], "user"), _turns(record["completion"], "assistant")
    elif not named and {"chosen", "rejected"} <= present:
        raise InputError(
            "it is a preference pair. For DPO, convert it without --tokenize and --chat. If 'chosen' holds "
            "the whole conversation, --text-column chosen trains on that."
        )
    elif not named and len(lacking := {"prompt", "completion"} - present) == 1:
        raise InputError(
            f"its {lacking.pop()!r} is empty or missing. A conversation needs 'prompt' and 'completion', or "
            f"a list of turns, which --text-column can name. Its columns are {given!r:.200}."
        )
    else:
        wanted = repr(named) if named else "'messages', 'conversations', or 'prompt' and 'completion'"
        raise InputError(
            f"it has no conversation: it needs {wanted}, and has values for "
            f"{[name for name in given if name in present]!r:.200}. --text-column can name a list of turns."
        )
    if not isinstance(turns, list) or not isinstance(context, list):
        raise InputError(f"{' or '.join(map(repr, columns))} holds no list of turns.")

    messages = [_message(turn, number) for number, turn in enumerate([*context, *turns], 1)]
    first_trained = len(context)
    if "system" in present and isinstance(record["system"], str) and _first_role(messages) != "system":
        messages.insert(0, {"role": "system", "content": record["system"]})
        first_trained += 1
    tools = _decoded(record["tools"]) if "tools" in present else None
    if not isinstance(tools, list | None):
        raise InputError("its column 'tools' holds no list of JSON schemas.")

    answers = [
        index for index in range(first_trained, len(messages)) if messages[index]["role"] == "assistant"
    ]
    trained = [index for index in answers if messages[index].get("weight") != 0]
    if not trained:
        condition = " whose weight is not 0" if answers else ""
        raise InputError(f"it has no assistant turn{condition}, and so nothing to train on.")
    used = [original_names.get(name, name) for name in (*columns, "system", "tools")]
    return Conversation(messages, tools or None, trained, used)


def _is_empty_text(value: Any) -> bool:
    return isinstance(value, str) and not value


def _first_role(messages: list[Message]) -> str | None:
    return messages[0]["role"] if messages else None


def _decoded(value: Any) -> Any:
    """Return a value that may have been stored as JSON text, as CSV must and Parquet often does."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _turns(value: Any, role: str) -> Any:
    """Return a prompt or a completion as turns. An answer such as 42 may have been stored as a number."""
    return [{"role": role, "content": str(value)}] if type(value) in (str, int) else value


def _message(turn: Any, number: int) -> Message:
    """Return a turn under the names that chat templates use."""
    if not isinstance(turn, dict) or (turn.get("role") is None and turn.get("from") is None):
        raise InputError(f"turn {number} is no object with 'role' and 'content', or with 'from' and 'value'.")
    message = {key: value for key, value in turn.items() if value is not None}
    if "role" not in message:
        message["role"] = message.pop("from")
        if "value" in message:
            message["content"] = message.pop("value")
    role = str(message["role"]).strip().lower()
    if role not in _ROLES:
        raise InputError(
            f"turn {number} has the unknown role {message['role']!r:.60}. The roles are system, "
            "user (or human), assistant (or gpt) and tool."
        )
    message["role"] = _ROLES[role]
    if role == "function_call":
        return _with_calls(message, number)

    content = message.get("content")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        message["content"] = "".join(part["text"] for part in content)
    elif not isinstance(content, str):
        is_result = message["role"] in ("tool", "ipython") and content is not None
        if not is_result and not (content is None and message.get("tool_calls")):
            held = "has no content" if content is None else f"holds {content!r:.60}"
            raise InputError(f"turn {number} {held}, and only text can be tokenized.")
    return message


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str) and part.get("type") == "text"


def _with_calls(message: Message, number: int) -> Message:
    """Return ShareGPT's function_call turn, whose text is one call or a list of them in JSON."""
    calls = _decoded(message.get("content"))
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise InputError(f"turn {number} is a function_call, and holds no JSON with 'name' and 'arguments'.")
    return message | {"content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]}
