"""Applies a tokenizer's chat template, and finds the assistant's turns in what it writes."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamfmt.converting.conversations import Conversation, Message
from streamfmt.errors import InputError

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
# A noncharacter of Unicode, which marks a place in a message so that it can be found in the rendered text.
_ANCHOR = "\ufdd0"
_ANSWER = "Xylophone"
_EXCHANGE = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": _ANSWER}]


class ChatTemplate:
    """The chat template of a transformers tokenizer.

    Generation tags, where the template has them, say what the assistant wrote. Otherwise a turn is what a
    model would have to generate: the text that the turn adds after the generation prompt.
    """

    def __init__(self, tokenizer: Any, note: Callable[[str], None]) -> None:
        """Learn from a short exchange how the template opens and closes an answer."""
        self.tokenizer, self._note = tokenizer, note
        self._takes_parts = False  # first try messages whose content is plain text
        self._takes_parts = not self._shows_answer()
        if _ANSWER not in self._render(_EXCHANGE):
            raise InputError("it leaves the answer out")
        asked, prompted = self._render(_EXCHANGE[:1]), self._render(_EXCHANGE[:1], prompt=True)
        opening, _, ending = self._render(_EXCHANGE).partition(_ANSWER)
        between = self._render(_EXCHANGE * 2).partition(_ANSWER)[2]
        always_prompts = prompted == asked == opening

        #: What follows the last turn, of any role: an end-of-text token, or a prompt that is always there.
        self._trailer = ending[self._common_prefix_length(ending, between) :]
        if always_prompts:
            self._trailer = ending[self._header_start(ending.removesuffix(self._trailer)) :]
        elif not asked.endswith(self._trailer):
            self._trailer = ""

        self._has_prompt = always_prompts or prompted != asked
        prompt = prompted if self._has_prompt else opening
        start = self._common_prefix_length(asked.removesuffix(self._trailer), prompt)
        #: What opens an answer. A space after it belongs to the answer's first token.
        self._header = prompt[start : self._common_prefix_length(prompt, opening)].rstrip(" ")

        #: What closes the last answer, and what closes an earlier one.
        self._last_closing = self._closing = ending.removesuffix(self._trailer)
        if between and not between.startswith(self._closing):
            self._closing = between[: self._tokenize(between)[1][0, 1]]

    def encode(self, chat: Conversation) -> tuple[str, list[int], NDArray[np.bool_]]:
        """Return the rendered text, its token ids, and which of them are of the turns to train on."""
        text = self._render(chat.messages, chat.tools)
        answers = sum(message["role"] == "assistant" for message in chat.messages)
        tagged = _GENERATION_TAG.search(self.tokenizer.get_chat_template(tools=chat.tools))
        if tagged and answers == len(chat.trained):
            found = self._apply(chat.messages, chat.tools, return_assistant_tokens_mask=True)
            return text, found["input_ids"], np.array(found["assistant_masks"], bool)

        ids, offsets = self._tokenize(text)
        mask, end = np.zeros(len(ids), bool), 0
        for turn in chat.trained:
            span = self._appended_span(chat, turn, text) or self._anchored_span(chat, turn, text)
            if span is None or span[0] < end:
                raise InputError(
                    "the chat template changes earlier turns as turns are added, so the assistant's turn "
                    f"{turn + 1} cannot be found in the whole conversation. Give --tokenize a folder whose "
                    "template has {% generation %} tags, or end a record with each answer."
                )
            start, end = span
            mask |= (offsets[:, 1] > start) & (offsets[:, 0] < end)
        return text, ids, mask

    def _appended_span(self, chat: Conversation, turn: int, text: str) -> tuple[int, int] | None:
        """Return a turn's place in `text`, if the template only appends to what it wrote before the turn."""
        before, through = self._render_around(chat.messages, chat.tools, turn, text)
        if not text.startswith(through):
            return None
        start = self._common_prefix_length(before, through)
        # A generation prompt may go on past the header, as with an opening <think>.
        if start == len(before) or before[:start].rstrip(" ").endswith(self._header):
            return self._skip_header(through, start), len(through)
        return None

    def _anchored_span(self, chat: Conversation, turn: int, text: str) -> tuple[int, int] | None:
        """Return a turn's place in `text`, judging only by what follows the message before it.

        This suits templates that move the system prompt, or that drop the reasoning of earlier answers.
        """
        messages = list(chat.messages)
        content = messages[turn - 1].get("content") if turn else None
        if not isinstance(content, str):
            return None
        end = len(content.rstrip())  # templates trim
        messages[turn - 1] = messages[turn - 1] | {"content": content[:end] + _ANCHOR + content[end:]}
        marked = self._render(messages, chat.tools)
        rendered = (*self._render_around(messages, chat.tools, turn, marked), marked)
        if any(version.count(_ANCHOR) != 1 for version in rendered):
            return None
        before, through, whole = (version.partition(_ANCHOR)[2] for version in rendered)
        if not text.endswith(whole):
            return None

        start = self._skip_header(whole, self._common_prefix_length(before, whole))
        written = through[self._skip_header(through, self._common_prefix_length(before, through)) :]
        if turn + 1 < len(messages) and written.endswith(self._last_closing):
            written = written.removesuffix(self._last_closing) + self._closing
        # Find the longest suffix of the turn that the whole conversation still has at this place.
        cuts = (cut for cut, character in enumerate(written) if whole.startswith(character, start))
        kept = next((written[cut:] for cut in cuts if whole.startswith(written[cut:], start)), "")
        if not kept.strip():
            return None
        if kept != written:
            self._note(
                "The chat template shortens an answer once another question follows, as by dropping its "
                "reasoning. Earlier answers are stored as the template leaves them."
            )
        start += len(text) - len(whole)
        return start, start + len(kept)

    def _render_around(self, messages: list[Message], tools: Any, turn: int, text: str) -> tuple[str, str]:
        """Return the text from which a model would generate a turn, and the text up to that turn's end."""
        through = text if turn + 1 == len(messages) else self._render(messages[: turn + 1], tools)
        through = through.removesuffix(self._trailer)
        if not turn:  # an empty conversation cannot be rendered
            return through[: max(through.find(self._header), 0) + len(self._header)], through
        before = self._render(messages[:turn], tools, prompt=True)
        return before if self._has_prompt else before.removesuffix(self._trailer), through

    def _skip_header(self, text: str, start: int) -> int:
        """Return where the answer starts, for a template that writes no generation prompt."""
        skipped = not self._has_prompt and text.startswith(self._header, start)
        return start + len(self._header) if skipped else start

    def _header_start(self, text: str) -> int:
        """Return where a header starts in the text between an answer and the next role's name."""
        ids, offsets = self._tokenize(text)
        starts = offsets[np.isin(ids, list(self.tokenizer.added_tokens_decoder)), 0]
        return int(starts[-1]) if len(starts) > 1 else len(text)  # the first closes the answer

    def _common_prefix_length(self, one: str, other: str) -> int:
        """Return the length of the texts' common start, which cuts no token of the first."""
        if other.startswith(one):
            return len(one)
        length = next((place for place, pair in enumerate(zip(one, other)) if pair[0] != pair[1]), len(other))
        _, offsets = self._tokenize(one)
        return int(offsets[offsets[:, 1] > length, 0].min(initial=length))

    def _shows_answer(self) -> bool:
        try:
            return _ANSWER in self._render(_EXCHANGE)
        except InputError:
            return False

    def _tokenize(self, text: str) -> tuple[list[int], NDArray[np.int64]]:
        """Return the ids, and as [tokens, 2] where each starts and ends in the text."""
        found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return found["input_ids"], np.array(found["offset_mapping"], np.int64).reshape(-1, 2)

    def _render(self, messages: list[Message], tools: Any = None, *, prompt: bool = False) -> str:
        return str(self._apply(messages, tools, tokenize=False, add_generation_prompt=prompt))

    def _apply(self, messages: list[Message], tools: Any, **options: Any) -> Any:
        if self._takes_parts:  # as the templates of some vision models do
            messages = [
                message | {"content": [{"type": "text", "text": message.get("content", "")}]}
                for message in messages
            ]
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, return_dict=True, tokenizer_kwargs={"verbose": False}, **options
            )
        except Exception as error:  # a template can raise anything
            raise InputError(f"the chat template refuses it ({error}).") from error
