"""The ways to say where a store is."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from streamfmt.errors import OptionError
from streamfmt.storage.location import redact
from streamfmt.storage.store import Store


def test_every_spelling_of_a_folder_is_the_same_absolute_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / "my data?"
    spellings = [folder, f"{folder}/", "my data?", "./my data?", "~/my data?", Path("~/my data?")]
    spellings += [f"file://{folder}", folder.as_uri(), f"local://{folder}"]
    stores = [Store(spelling) for spelling in spellings]
    monkeypatch.chdir("/")
    assert {(store.local_root, store.url) for store in stores} == {(folder, str(folder))}
    assert {store.path("a/b") for store in stores} == {str(folder / "a" / "b")}


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("", "not a location"),
        (None, "not a location"),
        (["a", "b"], "A list is not a location"),
        (Path("s3://bucket/data"), "two slashes"),
        ("s3://", "no bucket"),
        ("s33://bucket/data", "unknown protocol 's33'. Did you mean 's3'"),
        ("nothing::s3://bucket/data", "unknown protocol 'nothing'"),
        ("s3://key:very/secret@bucket/data", "^s3://bucket/data was given with a user"),
    ],
)
def test_a_bad_url_is_refused(url, message):
    with pytest.raises(OptionError, match=message):
        Store(url)


def test_options_that_are_not_a_dict_are_refused_unshown():
    with pytest.raises(OptionError, match=r"^storage_options is a str, and must be a dict[^=]*$"):
        Store("s3://bucket/data", "secret=value")


def test_a_url_whose_package_is_missing_names_the_extra():
    code = """
import sys
sys.modules.update(gcsfs=None, adlfs=None, huggingface_hub=None)
from streamfmt.errors import MissingExtraError
from streamfmt.storage.store import Store
for url in sys.argv[1:]:
    try:
        Store(url)
    except MissingExtraError as error:
        print(str(error).partition("pip install ")[2])
"""
    urls = ["gs://bucket/data", "zip://a::gcs://b/c.zip", "abfss://box/data", "hf://datasets/team/data"]
    said = subprocess.check_output([sys.executable, "-c", code, *urls], text=True)
    assert said.split() == ['".[gcs]"', '".[gcs]"', '".[azure]"', '".[hf]"']


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://user:pass@host/a?sig=1", "https://host/a"),
        ("sftp://user:p@ss@host/a", "sftp://host/a"),
        ("zip://a::https://token@host/b.zip?sig=1", "zip://a::https://host/b.zip"),
        ("failed: url='http://u:p@host/a?sig=1', twice", "failed: url='http://host/a', twice"),
        ("http://host:8080/a@b", "http://host:8080/a@b"),
        ("hf://datasets/org/name@main/data", "hf://datasets/org/name@main/data"),
        ("abfs://box@account.example/data", "abfs://box@account.example/data"),
    ],
)
def test_only_secrets_are_left_out_of_a_url(text, shown):
    assert redact(text) == shown


def test_a_store_inside_an_archive_on_s3_is_read(tmp_path, s3):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("data/chunks/a", b"0123456789")
    Store(s3.url, s3.options).write("all.zip", (tmp_path / "all.zip").read_bytes())
    store = Store(f"zip://data::{s3.url}/all.zip", {"s3": s3.options})
    assert store.read("chunks/a", 2, 5) == b"234"
    assert [entry.name for entry in store.list("chunks")] == ["chunks/a"]
    assert store.show("chunks/a") == f"zip://data/chunks/a::{s3.url}/all.zip"


def test_libraries_are_loaded_only_when_they_are_needed(tmp_path):
    script = f"""
import sys
from streamfmt.storage.store import Store
store = Store({str(tmp_path)!r})
store.create("a", b"1"), store.read("a"), store.list(""), store.copy_from(store, "a"), store.delete("a")
Store("s3://bucket/data").url
print([name for name in ("fsspec", "s3fs", "botocore", "aiohttp", "torch") if name in sys.modules])
"""
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True) == "[]\n"


def test_a_forked_child_that_exits_normally_leaves_its_parent_connected(s3):
    script = f"""
import gc, os, sys
from streamfmt.storage.store import Store
store = Store({s3.url!r}, {s3.options!r})
store.write("a", b"data")
if os.fork() == 0:
    del store
    gc.collect()
    sys.exit()
print(os.wait()[1], store.read("a"), store.retries)
"""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], text=True, capture_output=True)
    assert (done.stdout, done.stderr) == ("0 b'data' 0\n", "")
