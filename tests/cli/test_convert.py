"""`streamfmt convert`, from raw files to samples read back."""

import gzip
import json
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import webdataset

import streamfmt as sf
from tests.sources.mds.make_shards import FOLDER as MDS
from tests.support.raw_input import convert, picture, put, refusal, same, samples

ROWS = [{"id": number, "text": f"word{number} é", "score": number / 2} for number in range(5)]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def table(delimiter):
    return "\n".join(delimiter.join(map(str, cells)) for cells in [ROWS[0], *(row.values() for row in ROWS)])


def write_arrow(path):
    rows = pa.Table.from_pylist(ROWS)
    with pa.ipc.new_file(path, rows.schema) as writer:
        writer.write_table(rows)


TABLES = {
    "a.jsonl": lambda path: put(path, JSONL),
    "a.json.gz": lambda path: put(path, gzip.compress(json.dumps(ROWS).encode())),
    "a.csv": lambda path: put(path, table(",")),
    "a.tsv": lambda path: put(path, table("\t")),
    "a.parquet": lambda path: pq.write_table(pa.Table.from_pylist(ROWS), path),
    "a.arrow": write_arrow,
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_round_trip(here, name):
    TABLES[name](here / name)
    assert convert(name, "out").stdout == "Wrote 5 samples to out (version 1).\n"
    assert same(samples(), ROWS)
    convert(name, "out", "--mode=overwrite", "--columns=score,id", "--compression=none")
    assert same(samples(), [{"score": row["score"], "id": row["id"]} for row in ROWS])
    assert "no column 'txet'. Did you mean 'text'?" in refusal(name, "other", "--columns=id,txet")


def test_text_and_arrays_round_trip(here):
    convert(put(here / "a.txt", "one\n\ntwo"), "text")
    assert samples("text") == [{"text": "one"}, {"text": "two"}]
    np.save("a.npy", array := np.arange(6, dtype=np.float16).reshape(3, 2))
    convert("a.npy", "arrays")
    assert same(samples("arrays"), [{"array": row} for row in array])


def test_shards_round_trip():
    with open("a.tar", "wb") as file, webdataset.TarWriter(file) as writer:
        writer.write({"__key__": "a", "cls": 4, "png": picture(9)})
    convert("a.tar", "tar")
    (sample,) = samples("tar")
    assert (sample["__key__"], sample["cls"], sample["png"].getpixel((0, 0))) == ("a", 4, 9)
    convert(MDS / "zstd", "mds")
    sample = samples("mds")[5]
    assert (sample["huge"], sample["tokens"].tolist()) == (2**70 + 5, [0, 1, 2, 3, 4, 5])
    assert sample["raw_image"].getpixel((0, 0)) == sample["frames"][1].getpixel((0, 0)) == (5, 10, 7)


@pytest.mark.parametrize(("name", "column"), [("a.flac", "audio"), ("a.bin", "data")])
def test_files_round_trip(here, name, column):
    put(here / "in/yes" / name, b"\0\xff")
    convert("in", "out")
    assert samples() == [{column: b"\0\xff", "label": 0, "path": f"yes/{name}"}]


def test_appended_images_keep_the_labels_of_known_classes(here, place):
    for shade, path in enumerate(["old/dog", "old/fox", "new/cat", "new/fox"]):
        put(here / path / "a.png", picture(shade))
    options = [f"--storage-option={key}={json.dumps(value)}" for key, value in (place.options or {}).items()]
    options = [option if "{" in option else option.replace('"', "") for option in options]
    convert("old", place.url, *options)
    convert("new", place.url, "--mode=append", *options)
    dataset = sf.StreamingDataset(place.url, storage_options=place.options)
    assert dataset.metadata["classes"] == ["dog", "fox", "cat"]
    assert [(one["image"].getpixel((0, 0)), one["label"]) for one in dataset] == [
        (0, 0),
        (1, 1),
        (2, 2),
        (3, 1),
    ]


def test_labels_that_mean_other_classes_are_not_appended():
    for name in ("cat", "dog"):
        features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": [name]}}}}
        pq.write_table(pa.table({"label": [0]}, metadata={"huggingface": json.dumps(features)}), f"{name}.pq")
    convert("cat.pq", "out")
    assert "and ['dog'] for the samples to append" in refusal("dog.pq", "out", "--mode=append")


def test_an_appended_table_keeps_the_types_of_the_dataset(here):
    convert(put(here / "a.csv", "zip,price,n\n01067,1.5,1\n"), "out")
    notes = convert(put(here / "b.csv", "zip,price,n\n10115,2,\n"), "out", "--mode=append").stderr
    assert same(samples()[1], {"zip": "10115", "price": 2.0, "n": None})
    assert "'zip' is read as str" in notes and "'n'" not in notes


def test_an_append_tells_how_its_columns_differ(here):
    convert(put(here / "a.jsonl", JSONL), "out")
    assert convert("a.jsonl", "out", "--mode=append").stderr == ""
    notes = convert(put(here / "b.csv", "id,text,new\nx,y,z\n"), "out", "--mode=append").stderr
    assert "'id' held int, and now holds int, str" in notes
    assert "only some samples have the columns ['score', 'new']" in notes


def test_the_options_of_a_bucket_are_not_sent_to_a_web_source(s3, http_server):
    put(http_server.root / "a.jsonl", JSONL)
    options = [f"--storage-option={key}={value}" for key, value in s3.options.items()]
    convert(f"{http_server.url}/a.jsonl", s3.url, *options)
    assert samples(s3.url, storage_options=s3.options) == ROWS


def test_skipping_is_not_advised_where_nothing_would_be_left(here):
    message = refusal(put(here / "a.parquet", "junk"), "out")
    assert message.startswith("Error: a.parquet: it is damaged") and "--on-error" not in message
    assert "--on-error skip" in refusal(put(here / "a.jsonl", f"oops\n{JSONL}"), "out")


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv.gz"])
def test_one_large_file_gives_one_dataset_on_any_workers(here, name):
    texts = [f"{number} " * 1000 for number in range(2000)]
    if name == "a.jsonl":
        put(here / name, "\n".join(json.dumps({"n": n, "text": text}) for n, text in enumerate(texts)))
    else:
        rows = "".join(f'{n},"{text}"\n' for n, text in enumerate(texts))
        put(here / name, gzip.compress(f"n,text\n{rows}".encode(), 0))
    for workers in (0, 3):
        convert(name, f"out{workers}", "--chunk-bytes=1MiB", workers=workers)
    assert samples("out3") == [{"n": n, "text": text} for n, text in enumerate(texts)]
    assert sf.StreamingDataset("out3").fingerprint == sf.StreamingDataset("out0").fingerprint


@pytest.mark.parametrize(
    ("line", "reason"), [("{oops", "not valid JSON"), ('{"a": ' + "[" * 101 + "]" * 101 + "}", "100 levels")]
)
def test_a_bad_record_stops_the_run_or_is_listed(here, line, reason):
    put(here / "a.jsonl", f"{JSONL}{line}\n{JSONL}")
    message = refusal("a.jsonl", "out")
    assert (
        message.startswith("Error: a.jsonl, line 6: ") and reason in message and "--on-error skip" in message
    )
    assert not (here / "out").exists()
    result = convert("a.jsonl", "out", "--on-error=skip")
    assert result.stderr.startswith("Skipped a.jsonl, line 6: ") and "Skipped 1 bad record." in result.stdout
    assert samples() == ROWS * 2


def test_a_mended_file_converts_with_the_same_command(here):
    put(here / "a.jsonl", f"{JSONL}oops")
    command = ("a.jsonl", "out", "--max-record-size=80", "--chunk-size=1")  # so that some work is saved
    assert "line 6" in refusal(*command)
    put(here / "a.jsonl", JSONL)
    convert(*command)
    assert samples() == ROWS


@pytest.mark.parametrize(("content", "words"), [("", "no records in a.jsonl"), ("oops\n", "a.jsonl, line 1")])
def test_an_input_with_no_sample_overwrites_nothing(here, content, words):
    convert(put(here / "a.jsonl", JSONL), "out")
    assert words in refusal(put(here / "a.jsonl", content), "out", "--mode=overwrite", "--on-error=skip")
    assert samples() == ROWS


def test_a_destination_inside_the_source_is_not_read(here):
    put(here / "in/a.jsonl", JSONL)
    convert("in", "in/out")
    convert("in", "in/out", "--mode=append")
    assert samples("in/out") == ROWS * 2
    assert "streamfmt merge" in refusal("in/out", "copy")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("b.jsonl out", "does not exist"),
        ("a.jsonl done", "already holds a dataset of 5 samples. Use --mode append"),
        ("done/../a.jsonl a.jsonl", "is a file"),
        ("photos photos", "both a source and the destination"),
        ("photos/cat photos/dog", "seems to be a source"),
        ("a.jsonl out --compression=gzip", "zstd"),
        ("a.jsonl out --chunk-bytes=1XB", "--chunk-bytes='1XB' is not a size"),
        ("a.jsonl out --encoding=klingon", "--encoding klingon"),
        ("a.jsonl out --type=id=str", "--type does not apply to json"),
        ("a.jsonl out --eos-token=x", "only with --tokenize"),
        ("a.jsonl out --tokenize=missing.json", "does not exist"),
        ("a.jsonl out --tokenize=a.jsonl", "not a tokenizer.json"),
        ("nowhere://bucket/a.jsonl out", "nowhere"),
    ],
)
def test_a_mistake_gets_one_message(here, arguments, words):
    convert(put(here / "a.jsonl", JSONL), "done")
    for name in ("cat", "dog"):
        put(here / "photos" / name / "a.png", picture(0))
    assert words in refusal(*arguments.split())


@pytest.mark.parametrize("arguments", ["a", "a b --type=x=list", "a b --delimiter=ab", "a b --decimal=x"])
def test_a_malformed_option_shows_the_usage(arguments):
    assert "Usage:" in convert(*arguments.split(), code=2).stderr


@pytest.mark.parametrize(
    ("module", "arguments", "extra"),
    [("pyarrow.parquet", "a.parquet out", "arrow"), ("tokenizers", "a.txt out --tokenize=x", "tokenizers")],
)
def test_a_missing_extra_names_its_install_command(here, monkeypatch, module, arguments, extra):
    put(here / arguments.split()[0], "x")
    monkeypatch.setitem(sys.modules, module, None)
    assert f'pip install ".[{extra}]"' in refusal(*arguments.split())


def save_tokenizer(path, size, end="<|endoftext|>"):
    vocabulary = {"?": 0, **{f"word{number}": number + 1 for number in range(size - 2)}, end: size - 1}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(1)
    tokenizer.enable_padding(length=8)
    return put(path, tokenizer.to_str())


@pytest.mark.parametrize(("size", "dtype"), [(256, np.uint8), (257, np.uint16), (65_537, np.uint32)])
def test_text_becomes_whole_tokens_in_the_smallest_dtype(here, size, dtype):
    convert(put(here / "a.jsonl", JSONL), "out", "--tokenize", save_tokenizer(here / "t.json", size))
    assert same(samples()[3], {"id": 3, "tokens": np.array([4, 0, size - 1], dtype), "score": 1.5})
    assert sf.StreamingDataset("out").metadata["tokenizer"]["eos_token_id"] == size - 1


def test_the_text_and_its_end_can_be_named(here):
    put(here / "a.jsonl", '{"body": "word1", "n": 1}\n{"body": null}')
    save_tokenizer(here / "model/tokenizer.json", 9, end="STOP")
    command = ("a.jsonl", "out", "--tokenize=model")
    assert "--eos-token" in refusal(*command)
    assert "--text-column, such as 'body'" in refusal(*command, "--eos-token=STOP")
    put(here / "model/tokenizer_config.json", '{"eos_token": "STOP"}')
    command += ("--text-column=body", "--columns=tokens", "--on-error=skip")
    assert "line 2: column 'body' holds NoneType" in convert(*command, workers=2).stderr
    assert same(samples(), [{"tokens": np.array([2, 8], np.uint8)}])
    assert "would mean two things" in refusal(*command, "--mode=append", "--eos-token=word1")


def test_a_name_is_fetched_from_the_hub(here, monkeypatch):
    def download(name, file):
        if not (path := here / "hub" / name / file).exists():
            raise OSError("404 Client Error")
        return str(path)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    save_tokenizer(here / "hub/lab/tiny/tokenizer.json", 9)
    convert(put(here / "a.txt", "word0"), "out", "--tokenize=lab/tiny")
    assert samples()[0]["tokens"].tolist() == [1, 8]
    assert "404 Client Error" in refusal("a.txt", "other", "--tokenize=lab/huge")
