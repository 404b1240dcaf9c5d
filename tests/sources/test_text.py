"""Plain text, and what all text formats share: encodings, line ends and compression."""

import bz2
import gzip
import lzma

import pytest
import zstandard

from streamfmt.errors import InputError
from tests.support.raw_input import put, read

TEXTS = ["naïve café", "“€5” – informação", "plain"]
FILES = {
    "a.txt": "".join(f"{text}\n" for text in TEXTS),
    "a.csv": "text\n" + "".join(f"{text}\n" for text in TEXTS),
    "a.jsonl": "".join(f'{{"text": "{text}"}}\n' for text in TEXTS),
    "a.json": "[\n" + ",\n".join(f'{{"text": "{text}"}}' for text in TEXTS) + "\n]\n",
}
SAVED = {
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-le"),
    "utf-16 big-endian with no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n\n"),
    "no final newline": lambda text: text.rstrip(),
}
COMPRESSORS = {".gz": gzip.compress, ".zst": zstandard.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("way", SAVED)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, name, way):
    assert read(put(tmp_path / name, SAVED[way](FILES[name]))).column("text") == TEXTS


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files_are_read_through_all_their_members(tmp_path, name, suffix):
    data = FILES[name].encode("utf-16")
    packed = COMPRESSORS[suffix](data[:21]) + COMPRESSORS[suffix](data[21:])
    assert read(put(tmp_path / (name + suffix).upper(), packed)).column("text") == TEXTS
    assert read(put(tmp_path / name, packed)).column("text") == TEXTS


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("lost", [1, 20])
def test_a_compressed_file_that_is_cut_short_is_reported(tmp_path, suffix, lost):
    packed = COMPRESSORS[suffix](FILES["a.txt"].encode() * 50)
    assert "cut short" in read(put(tmp_path / f"a.txt{suffix}", packed[:-lost])).bad[0][1]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("before", [2**20 - 4, 2**20 - 3, 2**21])
def test_the_encoding_may_first_show_late_in_the_file(tmp_path, encoding, before):
    filler = ("x" * 999 + "\n") * (before // 1000) + "\n" * (before % 1000)
    reading = read(put(tmp_path / "a.txt", f"{filler}café".encode(encoding)))
    assert reading.clean[-1] == {"text": "café"}
    assert reading.noted("Windows-1252") == (encoding == "cp1252")


def test_a_stray_byte_in_utf8_spoils_only_its_line(tmp_path):
    reading = read(put(tmp_path / "a.txt", "é\n".encode() + b"\xff \xfe x\nok\n"))
    assert reading.samples == [{"text": "é"}, {"text": "ok"}] and reading.bad_places == [2]


def test_half_a_character_in_utf16_spoils_only_its_line(tmp_path):
    reading = read(
        put(tmp_path / "a.txt", "a\n\ud83d!\nb\n".encode("utf-16", "surrogatepass")), encoding="utf-16"
    )
    assert reading.samples == [{"text": "a"}, {"text": "b"}] and reading.bad_places == [2]


def test_a_guess_at_a_code_page_shows_the_line_as_it_was_read(tmp_path):
    path = put(tmp_path / "a.txt", "plain\nпривет мир".encode("cp1251"))
    assert read(path).noted("'ïðèâåò ìèð'. If that is wrong, give --encoding")
    reading = read(path, encoding="cp1251")
    assert reading.column("text") == ["plain", "привет мир"] and reading.notes == []


@pytest.mark.parametrize(("text", "encoding"), [("你好世界啊", "gbk"), ("こんにちはアイウエオ", "shift_jis")])
def test_other_scripts_are_not_taken_for_windows_1252(tmp_path, text, encoding):
    path = put(tmp_path / "a.txt", text.encode(encoding))
    with pytest.raises(InputError, match="--encoding"):
        read(path)
    assert read(path, encoding=encoding).column("text") == [text]


@pytest.mark.parametrize(("saved", "given"), [("utf-8-sig", "cp1251"), ("utf-16-be", "utf-16")])
def test_a_file_may_say_more_than_the_given_encoding(tmp_path, saved, given):
    assert read(put(tmp_path / "a.txt", FILES["a.txt"].encode(saved)), encoding=given).column("text") == TEXTS


def test_zstd_may_start_with_a_frame_to_skip(tmp_path):
    data = b"\x50\x2a\x4d\x18\x04\0\0\0size" + zstandard.compress(FILES["a.txt"].encode())
    assert read(put(tmp_path / "a.txt.zst", data)).column("text") == TEXTS


def test_binary_data_is_not_taken_for_text(tmp_path):
    assert (
        "not text"
        in read(put(tmp_path / "a.txt", b"PK\x03\x04\x14\0\x06\0\x08\0\0\0!\0abcdefg" * 9)).bad[0][1]
    )


def test_a_line_keeps_its_spaces_and_its_unusual_breaks(tmp_path):
    assert read(put(tmp_path / "a.txt", "  a\u2028b\x0cc \0\n")).column("text") == ["  a\u2028b\x0cc \0"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("limit", range(30, 36))
def test_paragraphs_stay_whole_across_pieces(tmp_path, newline, limit):
    paragraphs = [f"one {number}\ntwo\nthree" for number in range(20)]
    path = put(tmp_path / "a.txt", "\n \n".join(paragraphs).replace("\n", newline))
    assert read(path, split="paragraph", max_record_size=limit).column("text") == paragraphs
