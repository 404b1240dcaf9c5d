"""Megatron's and litdata's files as their own libraries wrote them, and flat rows of token ids."""

import shutil

import numpy as np
import pytest

import streamfmt as sf
from tests.converting.made.make import COUNT, FOLDER, plain_row, rich_row, tokens
from tests.support.raw_input import advice, convert, put, read, refusal, same, samples

DOCUMENTS = [{"tokens": tokens(number)} for number in range(COUNT)]
IDS = np.arange(10_000) % 1000 + 300


def packed():
    return np.concatenate([sample["tokens"] for sample in sf.StreamingDataset("out").pack(2)]).tolist()


@pytest.mark.parametrize("name", ["", "*", *(f"web_text_document{end}" for end in ("", ".idx", ".bin"))])
def test_megatrons_sequences_are_samples_that_can_be_packed(name):
    assert convert(FOLDER / "megatron" / name, "out").stderr == ""
    assert same(samples(), DOCUMENTS)
    assert packed() == [token for number in range(COUNT) for token in tokens(number)]


@pytest.mark.parametrize("name", ["megatron/web_text_document.idx", "megatron/web_text_document.bin"])
def test_megatrons_files_must_both_be_whole(here, name):
    shutil.copytree(FOLDER / "megatron", "megatron")
    put(here / name, (FOLDER / name).read_bytes()[:-2])
    assert "cut short" in refusal("megatron", "out")


@pytest.mark.parametrize("name", ["rich", "batch", "chunk", "sample"])
def test_litdatas_items_are_decoded_however_they_are_compressed(name):
    assert convert(FOLDER / name, "out").stderr == ""
    found, written = samples(), [rich_row(number) for number in range(COUNT)]
    assert [row.pop("image").tobytes() for row in found] == [row.pop("image").tobytes() for row in written]
    assert same([sorted(row.items()) for row in found], [sorted(row.items()) for row in written])


def test_litdatas_rows_tuples_and_tokens_keep_their_form():
    assert read(FOLDER / "arrow").clean == [plain_row(number) for number in range(COUNT)]
    assert same(read(FOLDER / "tuples").clean[4], (np.full((2, 1), 4), 4))
    convert(FOLDER / "tokens", "out")
    assert packed() == [token for number in range(COUNT) for token in tokens(number)]


def test_litdatas_pickles_are_never_loaded(here):
    shutil.copytree(FOLDER / "rich", "in")
    put(here / "in/index.json", (FOLDER / "rich/index.json").read_text().replace('"bytes"', '"pickle"'))
    reading = read("in")
    assert reading.column("blob") == [b"\0"] * COUNT and reading.noted("never loaded")


@pytest.mark.parametrize("name", ["rich", "batch", "sample", "arrow", "megatron"])
def test_any_damage_gives_samples_or_a_report(here, name):
    shutil.copytree(FOLDER / name, "in")
    path = here / "in" / ("web_text_document.idx" if name == "megatron" else "chunk-0-0.bin")
    data = path.read_bytes()
    for position in range(9, len(data), 13):
        put(path, data[:position])
        assert read("in").bad
        put(path, data[:position] + b"\xff" + data[position + 1 :])
        reading = read("in")
        assert reading.bad or len(reading.samples) == COUNT


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int64"])
def test_nanogpts_folder_gives_its_tokens(here, dtype):
    for name in ("input.txt", "meta.pkl", "prepare.py", "readme.md"):
        put(here / "in" / name, "x")
    IDS.astype(dtype).tofile("in/train.bin")
    IDS[:10].astype(dtype).tofile("in/val.bin")
    told = convert("in", "joined").stderr
    assert f"read as {dtype}" in told and "--token-dtype" in told and "--eos-token" in told
    convert("in", "out", *advice(told, "--subset"))
    assert packed() == IDS.tolist() and samples()[0]["tokens"].dtype == dtype
    convert("in/val.bin", "raw", *advice(told, "--format"))
    assert samples("raw")[0]["data"] == (here / "in/val.bin").read_bytes()


def test_the_dtype_and_the_end_of_a_document_can_be_given(here):
    ids = np.arange(3_000_000) % 250
    put(here / "in/a.bin", ids.astype(np.uint8).tobytes())
    options = advice(convert("in", "raw").stderr, "--format")
    convert("in", "out", *options, "--token-dtype=uint8", "--eos-token=249")
    assert [sample["tokens"].tolist() for sample in samples()] == [list(range(250))] * 12_000


def test_the_header_of_llm_c_is_no_tokens(here):
    header = np.zeros(256, np.int32)
    header[:3] = 20240520, 1, len(IDS)
    path = put(here / "fineweb_train_000001.bin", header.tobytes() + IDS.astype(np.uint16).tobytes())
    convert(path, "out")
    assert packed() == IDS.tolist()
    assert "its header says 10,000" in convert(put(path, path.read_bytes()[:-2]), "short", code=1).stderr


def test_a_flat_array_is_tokens_if_its_dtype_suggests_so_and_else_is_told():
    np.save("a.npy", IDS.astype(np.uint16))
    told = convert("a.npy", "out").stderr
    assert packed() == IDS.tolist()
    assert "10,000 samples" in convert("a.npy", "rows", *advice(told, "--format")).stdout
    np.save("b.npy", IDS)
    result = convert("b.npy", "numbers")
    assert "10,000 samples" in result.stdout
    convert("b.npy", "out", "--mode=overwrite", *advice(result.stderr, "--format"))
    assert packed() == IDS.tolist()
