"""convert --chat, and text that spells a special token."""

import csv
import itertools
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamfmt as sf
from tests.support.chats import CHATML, STYLES, WITH_TOOLS, save_tokenizer, turns, write_lines
from tests.support.raw_input import advice, convert, refusal, samples

COMMAND = ("chats.jsonl", "out", "--tokenize=model", "--chat")
GOOD = {"messages": turns("Hi", "Hello")}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
TOOL_USE = [
    *turns("Rain?"),
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": "drizzle"},
    {"role": "assistant", "content": "Yes"},
]


def chats(*records):
    return write_lines(Path("chats.jsonl"), *records)


def trained(tokenizer, sample):
    """Return the text of each run of tokens that has labels."""
    tokens, labels = sample["tokens"], sample["labels"]
    assert ((labels == tokens) | (labels == -100)).all()
    runs = itertools.groupby(labels.tolist(), lambda label: label != -100)
    return [tokenizer.decode(list(run)) for counts, run in runs if counts]


def ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, **options)["input_ids"]


@pytest.mark.parametrize("style", STYLES)
def test_the_ids_are_the_templates_and_only_the_answers_have_labels(style):
    template, earlier, last = STYLES[style]
    tokenizer = save_tokenizer("model", template)
    # Answers that repeat the question, look like a header, or start like a token.
    conversations = [
        turns("same", "same", "user", "assistant\nzoë 😀", " more ", "<b>", system="Be brief"),
        turns("One", "Two"),
    ]
    convert(chats(*({"messages": messages} for messages in conversations)), *COMMAND[1:])
    for messages, sample in zip(conversations, samples(), strict=True):
        parts = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
        assert sample["tokens"].tolist() == ids(tokenizer, parts if "parts" in style else messages)
        *answers, final = (one["content"] for one in messages if one["role"] == "assistant")
        assert trained(tokenizer, sample) == [*map(earlier.format, answers), last.format(final)]


def test_reasoning_is_trained_where_the_template_keeps_it():
    tokenizer = save_tokenizer("model", STYLES["reasoning"][0])
    messages = [one | {"reasoning_content": "hm"} for one in turns("a", "b", "c", "d")]
    assert "dropping its reasoning" in convert(chats({"messages": messages}), *COMMAND[1:]).stderr
    assert trained(tokenizer, samples()[0]) == ["b<|close|>", "<think>hm</think>d<|close|>"]


def test_a_template_that_rewrites_earlier_answers_is_refused_with_the_reason():
    rewriting = "{{ m.content if loop.last or m.role == 'user' else 'omitted' }}"
    save_tokenizer("model", CHATML.replace("{{ m.content }}", rewriting))
    chats(GOOD, {"messages": turns("a", "b", "c", "d")})
    assert "line 2: the chat template changes earlier turns" in refusal(*COMMAND)


def test_every_layout_gives_the_same_sample():
    tokenizer = save_tokenizer("model")
    messages = turns("Hi", "Hello", system="Be kind")
    shared = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    parts = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
    chats(
        {"messages": messages},
        {"messages": json.dumps(messages)},
        {"messages": parts},
        {"conversations": [{"from": "system", "value": "Be kind"}, *shared]},
        {"conversations": shared, "system": "Be kind"},
        {"prompt": "Hi", "completion": "Hello", "system": "Be kind"},
        {"prompt": messages[:2], "completion": messages[2:]},
        messages,
    )
    assert not convert(*COMMAND).stderr
    assert [sample["tokens"].tolist() for sample in samples()] == [ids(tokenizer, messages)] * 8
    assert [trained(tokenizer, sample) for sample in samples()] == [["Hello<|close|>\n"]] * 8


def test_tables_convert_too():
    tokenizer = save_tokenizer("model", WITH_TOOLS)
    pq.write_table(pa.Table.from_pylist([{"dialogue": TOOL_USE, "id": 7}]), "chats.parquet")
    convert("chats.parquet", *COMMAND[1:], "--text-column=dialogue")
    assert samples()[0]["tokens"].tolist() == ids(tokenizer, TOOL_USE)
    with open("sums.csv", "w", newline="") as file:
        csv.writer(file).writerows([["Prompt", "COMPLETION"], ["6 x 7", "42"], ["1 / 2", "0.50"]])
    convert("sums.csv", "sums", *COMMAND[2:])
    assert [trained(tokenizer, one) for one in samples("sums")] == [["42<|close|>\n"], ["0.50<|close|>\n"]]


@pytest.mark.parametrize("style", ["chatml", "generation tags"])
def test_answers_in_a_prompt_or_of_weight_zero_are_not_trained(style):
    tokenizer = save_tokenizer("model", STYLES[style][0])
    messages = turns("a", "b", "c", "d")
    weighted = [one | {"weight": int(one["content"] == "d")} for one in messages]
    convert(chats({"prompt": messages[:3], "completion": messages[3:]}, {"messages": weighted}), *COMMAND[1:])
    assert [[text[0] for text in trained(tokenizer, sample)] for sample in samples()] == [["d"], ["d"]]


def test_an_assistant_may_speak_first_and_a_user_last():
    tokenizer = save_tokenizer("model")
    convert(chats({"messages": turns("a", "Welcome", "b", "c", "Bye")[1:]}), *COMMAND[1:])
    assert trained(tokenizer, samples()[0]) == ["Welcome<|close|>\n", "c<|close|>\n"]


def test_tool_calls_are_trained_and_their_results_are_not():
    tokenizer = save_tokenizer("model", WITH_TOOLS)
    roles = ("human", "function_call", "observation", "gpt")
    shared = [{"from": a, "value": b} for a, b in zip(roles, ("Rain?", json.dumps(CALL), "drizzle", "Yes"))]
    chats({"messages": TOOL_USE, "tools": TOOLS}, {"conversations": shared, "tools": json.dumps(TOOLS)})
    assert not convert(*COMMAND).stderr
    for sample in samples():
        assert sample["tokens"].tolist() == ids(tokenizer, TOOL_USE, tools=TOOLS)
        assert trained(tokenizer, sample) == [f"{json.dumps(CALL)}<|close|>\n", "Yes<|close|>\n"]


def test_what_a_template_leaves_out_is_told():
    save_tokenizer("model", CHATML.replace("in messages", "in messages if m.role != 'tool'"))
    told = convert(chats({"messages": TOOL_USE, "tools": TOOLS}), *COMMAND[1:]).stderr
    assert all(words in told for words in ("column 'tools'", "tool calls", "some tool turns"))


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"messages": [*turns("a", "b"), {"role": "narrator", "content": "c"}]}, "unknown role 'narrator'"),
        ({"conversations": [{"from": "alien", "value": "c"}]}, "turn 1 has the unknown role 'alien'"),
        ({"messages": turns("a")}, "no assistant turn"),
        ({"messages": []}, "no assistant turn"),
        ({"messages": turns("a", None)}, "turn 2 has no content"),
        ({"messages": turns([{"type": "image"}], "b")}, "only text"),
        ({"messages": ["a", "b"]}, "turn 1 is no object"),
        ({"messages": turns("\ud800", "b")}, "not valid Unicode"),
        ({"messages": "a"}, "no list of turns"),
        ({"text": "a"}, "no conversation"),
        ({"prompt": "a", "completion": ""}, "'completion' is empty or missing"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "For DPO, convert it without --tokenize"),
        ({"messages": turns("a", "b", system="c")}, "refuses it (No system role)"),
        (GOOD | {"labels": 1}, "already has a column 'labels'"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(record, words):
    save_tokenizer(
        "model", "{{ raise_exception('No system role') if messages[0].role == 'system' }}" + CHATML
    )
    chats(GOOD, record, GOOD)
    told = refusal(*COMMAND)
    assert "chats.jsonl, line 2: " in told
    assert words in told


def test_the_result_tells_its_tokenizer_and_packs_whole():
    tokenizer = save_tokenizer("model")
    records = [{"id": n, "source": "web", "messages": turns("q" * n, f"a{n}")} for n in range(1, 9)]
    chats(*records, {"messages": []})
    command = ("chats.jsonl", "out", "--tokenize=model/tokenizer.json", "--chat", "--on-error=skip")
    assert "no column 'ids'" in refusal(*command, "--columns=tokens,ids")
    assert "line 9" in convert(*command, "--columns=tokens,labels,id").stderr
    dataset = sf.StreamingDataset("out")
    assert list(dataset[0]) == ["tokens", "labels", "id"]
    assert dataset[0]["tokens"].dtype == np.uint16

    convert(write_lines(Path("plain.jsonl"), {"text": "a"}), "plain", command[2])
    assert dataset.metadata["tokenizer"] == sf.StreamingDataset("plain").metadata["tokenizer"]
    answers = [text for sequence in dataset.pack(64, whole=True) for text in trained(tokenizer, sequence)]
    assert sorted(answers) == [f"a{n}<|close|>\n" for n in range(1, 9)]


@pytest.mark.parametrize("style", ["chatml", "generation tags", "mistral, whose system prompt moves"])
def test_a_special_token_in_a_turn_is_noted_and_can_stay_text(style):
    template, _, last = STYLES[style]
    tokenizer = save_tokenizer("model", template)
    messages = turns("What is <|close|>?", "a", "And </s>?", "It ends </s> text", system="Be brief")
    told = convert(chats({"messages": messages}), *COMMAND[1:]).stderr
    assert "such as <|close|>" in told
    assert samples()[0]["tokens"].tolist() == ids(tokenizer, messages)

    assert not convert(*COMMAND, "--mode=overwrite", *advice(told, "--split-special-tokens")).stderr
    (sample,) = samples()
    assert tokenizer.decode(sample["tokens"]) == tokenizer.apply_chat_template(messages, tokenize=False)
    assert len(sample["tokens"]) == len(ids(tokenizer, messages)) + len("|close|>/s>/s>")
    assert trained(tokenizer, sample)[-1] == last.format("It ends </s> text")


def test_a_special_token_in_plain_text_is_noted_and_can_stay_text():
    tokenizer = save_tokenizer("model")
    command = (write_lines(Path("a.jsonl"), {"text": "a"}, {"text": "<|close|>"}), "out", "--tokenize=model")
    assert "--split-special-tokens" in convert(*command).stderr
    assert tokenizer.convert_ids_to_tokens(samples()[1]["tokens"].tolist()) == ["<|close|>", "</s>"]
    assert not convert(*command, "--mode=overwrite", "--split-special-tokens", workers=1).stderr
    assert tokenizer.convert_ids_to_tokens(samples()[1]["tokens"].tolist()) == [*"<|close|>", "</s>"]


def test_a_mistake_names_the_way_out():
    save_tokenizer("model", None)
    chats(GOOD)
    assert "has no chat template" in refusal(*COMMAND)
    assert "only with --tokenize" in refusal("chats.jsonl", "out", "--chat")
    assert "give --chat" in refusal(*COMMAND[:-1])
    Path("model/chat_template.jinja").write_text("{% if")
    assert "fails on a plain question and answer" in refusal(*COMMAND)
