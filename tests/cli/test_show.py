"""`streamfmt show`, and a dataset's view in a notebook."""

import base64
import html.parser
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamfmt as sf
from testbed.recordings import all_frames, enlarged, pitch, sound_file, tone, video_file
from tests.support.folders import numbered, run, write

HOSTILE = "<script>alert(1)</script>\"'><img src=x onerror=alert(1)>&amp;"


class Page(html.parser.HTMLParser):
    """What a browser would make of a page: its tags, its text, and the files that it holds."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self.files = [], [], {"img": [], "audio": []}
        self.feed(source)
        self.text = "\n".join(self.texts)
        self.indices = [int(found[1]) for text in self.texts if (found := re.fullmatch(r"#(\d+).*", text))]

    def handle_starttag(self, name, attributes):
        self.tags.append(name)
        assert not [key for key, _ in attributes if key.startswith("on") or key == "href"]
        if source := dict(attributes).get("src"):
            assert source.startswith("data:")
            self.files[name].append(base64.b64decode(source.partition(",")[2]))

    def handle_data(self, text):
        if self.tags[-1] != "style":
            self.texts.append(text)

    def images(self):
        return [PIL.Image.open(io.BytesIO(data)) for data in self.files["img"]]


def show(*arguments):
    return Page(run("show", *arguments, "-o", "-").stdout_bytes.decode())


def photo(mode="RGB", size=(900, 600), form="JPEG"):
    file = io.BytesIO()
    PIL.Image.linear_gradient("L").resize(size).convert(mode).save(file, form)
    return sf.Image(file.getvalue())


def test_each_kind_of_value_is_shown_in_its_own_way(tmp_path):
    sound, video = sound_file(tone(440, 0.5, 8000), 8000, "flac"), video_file(3)
    sample = {
        "image": photo(),
        "label": 1,
        "text": "Grüße",
        "audio": {"bytes": sound, "path": "a"},
        "video": video,
    }
    sample |= {
        "array": np.zeros((3, 70), "f4"),
        "chat": [{"role": "user"}],
        "blob": b"\x00\xff",
        "none": None,
    }
    page = show(
        write(
            tmp_path,
            [sample, {"label": 0, "image": sf.Image(b"\xff?")}],
            metadata={"classes": ["cat", "dog"]},
        )
    )
    thumbnail, frame = page.images()
    assert thumbnail.size == (400, 267) and np.array_equal(frame, all_frames(video)[0].transpose(1, 2, 0))
    assert page.files["audio"] == [sound]
    assert {"dog", "cat", "Grüße", "float32 [3, 70]", "user", "00 ff", "None"} <= set(page.texts)
    for fact in (
        "900 × 600",
        "do not decode",
        "dog (1), cat (1)",
        "missing in 1",
        "seconds 0.5 · rate 8,000",
    ):
        assert fact in page.text


def test_images_of_every_mode_have_a_thumbnail(tmp_path):
    held = [photo(mode, (9, 5), "TIFF") for mode in ("1", "L", "LA", "P", "RGBA", "CMYK", "I;16", "F")]
    held += [photo(size=(1, 3000)), PIL.Image.new("RGB", (1, 1)), np.zeros((28, 28), "u1"), photo().data]
    assert len(show(write(tmp_path, held)).images()) == len(held)


def test_a_long_sound_is_shown_by_its_beginning(tmp_path):
    page = show(write(tmp_path, [sound_file(tone(440, 200, 8000), 8000)]))
    excerpt = sf.DecodeAudio(8000).decode(*page.files["audio"], Random(0))
    assert "the first 30 s play" in page.text and round(pitch(excerpt, 8000)) == 440
    assert len(excerpt) == 30 * 8000


def test_a_sound_that_is_cut_short_is_shown_as_bytes(tmp_path):
    page = show(write(tmp_path, [sound_file(tone(440, 2, 8000, rise=900), 8000, "flac")[:-900]]))
    assert "66 4c 61 43" in page.text and not page.files["audio"]


def test_a_large_video_is_not_downloaded_for_its_first_frame(s3, proxy):
    write(s3, [{"video": enlarged(video_file(3))}] * 2, compression=None)
    s3.options = proxy.options
    assert len(show(s3).images()) == 2 and proxy.bytes_served < 1_200_000


def test_a_thread_that_has_shown_a_video_does_not_hang_forked_workers(tmp_path):
    dataset = sf.StreamingDataset(write(tmp_path, [{"video": video_file(3)}] * 2))
    loader = sf.StreamingDataLoader(dataset, 1, num_workers=1, multiprocessing_context="fork", timeout=30)
    with ThreadPoolExecutor(1) as thread:  # a fork frees what the threads that it lacks had kept
        assert Page(thread.submit(dataset._repr_html_).result()).images()
        assert len(list(loader)) == 2


def test_stored_text_stays_text(tmp_path):
    sample = {
        HOSTILE: HOSTILE,
        "label": 0,
        "nested": {HOSTILE: [HOSTILE.encode()]},
        f"{HOSTILE}!": photo(size=(4, 4)),
    }
    url = write(
        tmp_path / "<b>x", [sample | {"codes": "\x1b[31m\u202e\ud800"}], metadata={"classes": [HOSTILE]}
    )
    for page in (show(url), Page(sf.StreamingDataset(url)._repr_html_())):
        assert not {"script", "b"} & set(page.tags) and page.tags.count("img") == 1
        assert page.texts.count(HOSTILE) == 6 and r"\x1b[31m\u202e\ud800" in page.texts


def test_a_range_a_draw_and_a_step_choose_the_samples(tmp_path):
    url = write(tmp_path, numbered(0, 100), chunk_size=10)
    assert show(url).indices == list(range(24))
    assert show(url, "--range", "40:70").indices == list(range(40, 70))
    assert show(url, "--range=-5:", "-n", 2).indices == [95, 96]
    drawn = [show(url, "--random", "--range", "50:", "--seed", seed).indices for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2] and len(set(drawn[0])) == 24 and min(drawn[0]) >= 50
    job = ["--batch-size", 4, "--ranks-per-node", 2, "--seed", 7, "--epoch", 1, "--step", 3]
    loaders = [
        sf.StreamingDataLoader(
            sf.StreamingDataset(url), 4, True, seed=7, rank=rank, world_size=2, ranks_per_node=2
        )
        for rank in (0, 1)
    ]
    batches = [loader.batch_at(3, epoch=1) for loader in loaders]
    assert show(url, *job).indices == [number for batch in batches for number in batch["id"].tolist()]
    assert set(batches[1]["text"]) < set(show(url, *job, "--rank", 1).texts)


def test_a_step_is_counted_from_a_saved_state(tmp_path):
    url = write(tmp_path / "data", numbered(0, 40))
    loader = sf.StreamingDataLoader(sf.StreamingDataset(url), 4, True, seed=5)
    next(batches := iter(loader))
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    page = show(url, "--batch-size", 4, "--state", tmp_path / "state.json", "--step", 0)
    assert page.indices == next(batches)["id"].tolist() and "step 0 after the state" in page.text


def test_parquet_is_shown_in_place(tmp_path):
    images = [{"bytes": photo(size=(30, 20)).data, "path": "a.jpg"}, None]
    pq.write_table(pa.table({"image": images, "text": ["one", "two"]}), tmp_path / "a.parquet")
    page = show(tmp_path / "a.parquet")
    assert [image.size for image in page.images()] == [(30, 20)] and {"one", "two"} < set(page.texts)


def test_packed_sequences_mixtures_and_empty_data_are_shown(tmp_path):
    urls = [write(tmp_path / name, [{"tokens": np.arange(9, dtype="u2") + 100}] * 3) for name in "ab"]
    page = show(*urls, "--seq-len", 4, "--weights", "1,1")
    assert "104 105 106 107" in page.texts and "#1 of source 1" in page.texts
    assert "0 samples" in show(write(tmp_path / "empty", [])).text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--range 5", "no range"),
        ("--range 30:40", "none of the 10 samples"),
        ("--step 0 --random", "--step excludes"),
        ("--epoch 2", "Give its --step too"),
        ("--step 0 --nodes 64", "up to 2,000"),
    ],
)
def test_wrong_choices_are_explained(tmp_path, words, message):
    assert message in run("show", write(tmp_path, numbered(0, 10)), *words.split(), status=2).stderr


def test_only_an_earlier_page_is_replaced_unasked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("notes", numbered(0, 3))
    run("show", "notes")
    assert "2 samples to notes.html" in run("show", "notes", "-n", 2).stdout
    (tmp_path / "notes.html").write_text("mine")
    assert "--overwrite" in run("show", "notes", status=1).stderr
    assert (tmp_path / "notes.html").read_text() == "mine"


def test_a_notebook_shows_the_first_samples_of_any_view(tmp_path):
    url = write(tmp_path, [{"image": photo(size=(30, 20)), "id": number} for number in range(20)])
    dataset = sf.StreamingDataset(url, decode={"image": sf.DecodeImage(16)})
    page = Page(dataset[10:]._repr_html_())
    assert [image.size for image in page.images()] == [(30, 20)] * 8 and "id" in page.texts
    assert "int · 10 to 17" in page.texts and "html" not in page.tags
    page = Page(dataset.map(lambda sample: (sample["image"], 1 / sample["id"]))._repr_html_())
    assert [image.size for image in page.images()] == [(16, 16)] * 7 and "ZeroDivisionError" in page.text
    assert (
        "#0 of source b"
        in Page(sf.CombinedStreamingDataset({"a": dataset[:1], "b": dataset})._repr_html_()).texts
    )
