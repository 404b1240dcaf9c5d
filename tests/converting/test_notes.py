"""Each note of a conversion is shown once, however many workers come upon it."""

import copy
import subprocess
import sys

from PIL import Image

from streamfmt.converting.notes import UniqueNotes, shared_notes


def test_several_workers_show_a_note_once(tmp_path):
    (tmp_path / "photos").mkdir()
    rows = []
    for number in range(160):
        Image.new("L", (64, 64), number).save(tmp_path / "photos" / f"{number}.png")
        rows.append(f'{{"file_name": "{number}.png", "bbox{number // 8 % 2}": [1, 2, 3, 4]}}\n')
    rows[:16] = [f'{{"file_name": "{number}.png"}}\n' for number in range(16)]  # nothing to note at the start
    (tmp_path / "photos" / "metadata.jsonl").write_text("".join(rows))
    arguments = ["convert", tmp_path / "photos", tmp_path / "out", "--max-side=8", "--workers=3"]
    command = [sys.executable, "-c", "from streamfmt_cli.main import main; main()", *arguments]
    notes = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert [notes.count(f"coordinates in 'bbox{number}'") for number in range(2)] == [1, 1]


def test_copies_share_what_was_shown():
    shown = []
    with shared_notes(shown.append) as note:
        first, second = copy.deepcopy(note), copy.deepcopy(note)
        first("a")
        second("a")
        second("b\udcff")
        note("b\udcff")
    assert shown == ["a", "b\udcff"]


def test_a_worker_that_cannot_reach_the_folder_still_shows_the_note(tmp_path):
    shown = []
    note = UniqueNotes(shown.append, str(tmp_path / "on-another-machine"))
    note("a")
    note("a")
    assert shown == ["a"]
