"""Media with a manifest, with sidecars, or in parallel folders."""

import json
import re
from pathlib import Path

import datasets
import pytest

import streamfmt as sf
from streamfmt.format.images import Image
from streamfmt.storage.store import Store
from tests.support.raw_input import advice, convert, picture, put, read, refusal, samples


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def pictures(folder, *names):
    for shade, name in enumerate(names):
        put(folder / name, picture(shade))


def shades(column="image", url="out"):
    return [sample[column].getpixel((0, 0)) for sample in samples(url)]


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_metadata_is_joined_as_datasets_joins_it(here, name):
    pictures(here / "in", "cat/a.png", "dog/b.png", "dog/unnamed.png")
    rows = [
        {"file_name": file, "mask_file_name": "cat/a.png", "text": file[0]}
        for file in ("dog/b.png", "cat/a.png")
    ]
    table = "\n".join(",".join(cells) for cells in (rows[0], *(row.values() for row in rows)))
    put(here / "in" / name, table if name == "metadata.csv" else lines(*rows))
    told = convert("in", "out", workers=2).stderr
    assert "no row names are left out: 1 (in/dog/unnamed.png)" in told

    def plain(row):
        return {
            key: value if key == "text" else value.tobytes() for key, value in row.items() if key != "path"
        }

    theirs = datasets.load_dataset("imagefolder", data_dir="in", split="train", cache_dir="cache")
    assert list(map(plain, samples())) == list(map(plain, theirs))
    convert("in", "labelled", *advice(told, "--labels"), "--columns=label,path")
    assert samples("labelled") == [{"label": 1, "path": "dog/b.png"}, {"label": 0, "path": "cat/a.png"}]


@pytest.mark.parametrize("one_table", [False, True])
def test_a_subset_takes_the_rows_of_its_own_files(here, one_table):
    pictures(here / "in", "test/a.png", "train/a.png")
    if one_table:
        put(here / "in/metadata.csv", "file_name,n\ntest/a.png,0\ntrain/a.png,1\n")
    else:
        put(here / "in/test/metadata.csv", "file_name,n\na.png,0\n")
        put(here / "in/train/metadata.csv", "file_name,n\na.png,1\n")
    convert("in", "out", *advice(convert("in", "joined").stderr, "--subset"))
    assert shades() == [sample["n"] for sample in samples()] == [1]


@pytest.mark.parametrize(
    ("source", "cell"),
    [
        ("in", "photos/b.png"),
        ("in", "b.png"),
        ("in", "b"),
        ("in", ".\\photos\\b.png"),
        ("in/labels.csv", "b.png"),
        ("in/labels.csv", "{here}/in/photos/b.png"),
    ],
)
def test_a_table_of_names_is_joined_by_the_option_that_its_note_gives(here, source, cell):
    pictures(here / "in/photos", "a.png", "b.png", "c.png")
    put(here / "in/labels.csv", f"id,label\n{cell.format(here=here)},dog\n")
    told = convert(source, "out", *advice(convert(source, "plain").stderr, "--files")).stderr
    assert shades() == [1] and samples()[0]["label"] == "dog" and "no row names are left out: 2" in told


def test_a_kaggle_download_gives_its_training_set(here):
    pictures(here / "in", "train_images/7.png", "train_images/9.png", "test_images/8.png")
    put(here / "in/train.csv", "id,label\n7,3\n")
    put(here / "in/test.csv", "id\n8\n")
    put(here / "in/sample_submission.csv", "id,label\n8,0\n")
    options = advice(convert("in", "--subset=train", "--dry-run").stderr, "--files")
    convert("in", "out", "--subset=train", *options)
    assert [list(sample) for sample in samples()] == [["id", "label", "image", "path"]] and shades() == [0]


def test_a_speech_manifest_may_lead_outside_only_when_allowed(here):
    row = {"audio_filepath": str(put(here / "wavs/a.wav", b"RIFF")), "duration": 1.5, "text": "hi"}
    put(here / "lists/train.json", lines(row, row))
    message = refusal("lists/train.json", "out", "--files=audio_filepath")
    assert "line 1" in message and "outside the source" in message and "--allow-outside" in message
    convert("lists/train.json", "out", *advice(convert("lists/train.json", "paths").stderr, "--files"))
    assert samples() == [row | {"audio": b"RIFF", "path": "../wavs/a.wav"}] * 2


@pytest.mark.parametrize(
    "name", ["../secret.png", "x/../../secret.png", "link.png", "up/secret.png", "{here}/secret.png"]
)
def test_no_spelling_of_a_name_leads_outside(here, name):
    pictures(here, "secret.png", "in/a.png")
    (here / "in/link.png").symlink_to(here / "secret.png")
    (here / "in/up").symlink_to(here)
    put(here / "in/metadata.jsonl", lines({"file_name": name.format(here=here)}))
    assert "outside the source" in convert("in", "out", code=1).stderr
    convert("in", "out", "--allow-outside")
    assert shades() == [0]


def test_a_named_file_that_is_missing_or_broken_makes_a_bad_record(here):
    pictures(here / "in", "a.png")
    put(here / "in/broken.png", b"junk")
    put(here / "in/metadata.csv", "file_name,n\na.png,1\ngone.png,2\nbroken.png,3\n,4\n")
    assert "metadata.csv, line 3: it names 'gone.png'" in refusal("in", "out")
    assert "Skipped 3 bad records" in convert("in", "out", "--on-error=skip").stdout


def test_metadata_that_cannot_be_read_stops_the_run_and_alone_is_a_table(here):
    pictures(here / "in", "a.png")
    put(here / "in/metadata.csv", "file_name,text\na.png,one, two\n")
    assert "the header has 2 cells" in refusal("in", "out")
    put(here / "in/metadata.csv", "file_name\na.png\n")
    assert read("in/metadata.csv").clean == [{"file_name": "a.png"}]


def test_a_subset_may_have_no_metadata(here):
    pictures(here / "in", "test/a.png", "train/a.png")
    put(here / "in/train/metadata.csv", "file_name,n\na.png,1\n")
    assert read("in", subset="test").column("path") == ["test/a.png"]


def test_any_text_in_place_of_a_name_is_only_a_bad_record(here):
    pictures(here / "in", "a.png")
    put(
        here / "in/list.jsonl",
        lines(*({"f": name} for name in ("x" * 300, "a\0/b", "\ud800/b", ".", "a.png"))),
    )
    assert len(read("in", format="images").clean) == 1
    assert read("in", files=("f",)).bad_places == [1, 2, 3, 4]


def test_a_manifest_and_its_files_may_lie_in_a_bucket(s3):
    store = Store(s3.url, s3.options)
    store.write("in/x/a.png", picture(1))
    store.write("in/x/b.png", picture(2))
    store.write("in/metadata.csv", b"file_name\nx/a.png\nx/gone.png\n../a.png\n")
    for source, files in (("in", ()), ("in/metadata.csv", ("file_name",))):
        reading = read(f"{s3.url}/{source}", storage_options=s3.options, files=files)
        assert [sample["image"] for sample in reading.samples] == [Image(picture(1))]
        assert reading.bad_places == [3, 4] and reading.noted("x/b.png")


def test_sidecars_join_the_files_of_their_stem(here):
    pictures(here / "in", "v1.2.png", "v1.png", "z.png")
    put(here / "in/v1.2.txt", "café\r\n".encode("utf-16"))
    put(here / "in/v1.txt", "one")
    put(here / "in/v1.png.json", '{"a": 1}')
    put(here / "in/orphan.txt", "none")
    reading = read("in")
    assert reading.column("text") == ["café", "one", None] and reading.column("json") == [
        None,
        {"a": 1},
        None,
    ]
    assert reading.noted("None for 1 that have none, such as in/z.png") and reading.noted("orphan.txt")
    assert len(read("in", format="files").clean) == 7


@pytest.mark.parametrize(("name", "column"), [("a.wav", "audio"), ("a.mp4", "data")])
def test_sounds_and_videos_have_sidecars_too(here, name, column):
    put(here / "in/yes" / name, b"x")
    put(here / "in/yes/a.txt", "yes")
    assert read("in").clean == [{column: b"x", "label": 0, "text": "yes", "path": f"yes/{name}"}]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.png", "masks/{}.png"),
        ("train/imgs/{}.png", "train/masks/{}_mask.png"),
        ("images/val/{}.png", "masks/val/{}.png"),
    ],
)
def test_images_are_paired_with_their_masks(here, image, mask):
    pictures(here / "in", *(pattern.format(stem) for stem in "ab" for pattern in (image, mask)))
    told = convert("in", "out").stderr
    assert (shades(), shades("mask"), list(samples()[0])) == ([0, 2], [1, 3], ["image", "mask", "path"])
    assert "4 samples" in convert("in", "classes", *advice(told, "--labels")).stdout


def test_masks_in_the_folder_of_their_images_join_them(here):
    pictures(here / "in", "ill/a.png", "ill/a_mask.png", "well/a.png", "well/a_mask.png", "well/b.png")
    told = convert("in", "out").stderr
    assert shades() == [0, 2, 4] and [sample["label"] for sample in samples()] == [0, 1, 1]
    assert [sample["mask"] and sample["mask"].getpixel((0, 0)) for sample in samples()] == [1, 3, None]
    assert "5 samples" in convert("in", "all", *advice(told, "--format")).stdout


def test_a_few_names_that_end_like_a_masks_stay_samples(here):
    pictures(here / "in", "face.png", "face_mask.png", "gas_mask.png", "hat.png", "shoe.png")
    assert len(read("in").column("path")) == 5


def test_the_advice_for_a_table_of_each_split_takes_the_training_split(here):
    pictures(here / "in", "test/c.png", "test/d.png", "train/a.png", "train/b.png")
    put(here / "in/train.csv", "id,label\na,cat\nb,dog\n")
    put(here / "in/test.csv", "id\nc\nd\n")
    assert "give --files 'train/{id}.png' --subset train." in convert("in", "--dry-run").stderr
    convert("in", "out", "--files", "train/{id}.png", "--subset", "train")
    assert shades() == [2, 3] and [sample["label"] for sample in samples()] == ["cat", "dog"]


def test_yolos_labels_join_the_images_of_one_split(here):
    pictures(here / "in", "images/train/a.png", "images/train/background.png", "images/val/a.png")
    for split in ("train", "val"):
        put(here / f"in/labels/{split}/a.txt", f"0 {split}\n")
    assert read("in", subset="train").column("label") == ["0 train", None]


def test_folders_of_any_names_are_paired_only_on_request(here):
    pictures(here / "in", "day/0.png", "night/0.png")
    assert read("in").column("label") == [0, 1] and read("in").notes == []
    convert("in", "out", "--pair=night,day")
    assert (shades(), shades("day")) == ([1], [0])
    assert "no folder 'dusk'" in refusal("in", "other", "--pair=day,dusk")


def test_folders_that_may_be_pairs_or_classes_stay_classes_and_are_told(here):
    pictures(here / "in", "clean/0.png", "noisy/0.png")
    convert("in", "out", *advice(convert("in", "classes").stderr, "--pair"))
    assert (shades(), shades("clean"), shades(url="classes")) == ([1], [0], [0, 1])
    pictures(here / "odd", "images/a.png", "masks/b.png")
    convert("odd", "bare", *advice(convert("odd", "labelled").stderr, "--labels"))
    assert list(samples("bare")[0]) == ["image", "path"]


def test_a_table_with_no_header_names_files_too(here):
    put(here / "in/wavs/a.wav", b"RIFF")
    put(here / "in/wavs/b.wav", b"")
    put(here / "in/metadata.csv", 'a|"Said, he\n' * 3)
    assert "--files" in convert("in", "bare").stderr
    convert("in", "out", "--names=id,text", "--quote=none", "--delimiter=|", "--files=wavs/{id}.wav")
    assert samples() == [{"id": "a", "text": '"Said, he', "audio": b"RIFF", "path": "wavs/a.wav"}] * 3


def test_coco_converts_by_the_recipe_that_its_note_names(here):
    pictures(here / "coco/train2017", "1.png", "2.png")
    coco = {
        "images": [{"id": number, "file_name": f"{number}.png"} for number in (1, 2)],
        "annotations": [{"image_id": 2, "bbox": [0, 0, 1, 1], "category_id": 5}],
    }
    put(here / "coco/annotations/instances_train2017.json", json.dumps(coco, indent=1))
    assert "COCO recipe in docs/convert.md" in convert("coco", "out").stderr
    manual = (Path(__file__).parents[2] / "docs/convert.md").read_text()
    exec(re.search(r"### COCO.*?```py\n(.*?)```", manual, re.DOTALL)[1], {})
    assert [len(sample["objects"]) for sample in sf.StreamingDataset("data/coco")] == [0, 1]
