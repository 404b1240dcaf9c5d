"""Records what a release promises. Run it once at each release, and commit the new folder:

python -m tests.promises.record
"""

import json
import sys
import tempfile
from pathlib import Path

import streamfmt as sf
from tests.promises import behaviour, interface, programs

RELEASES = Path(__file__).parent / "releases"


def record(folder):
    data = folder / "data"
    programs.write_datasets(data)
    states = {name: behaviour.save_states(data, name)[0] for name in programs.LOADERS}
    with tempfile.TemporaryDirectory() as scratch:
        records = {
            "interface": interface.describe(Path(scratch)),
            "datasets": {name: behaviour.read_dataset(data, name) for name in programs.DATASETS},
            "states": states,
            "batches": {name: behaviour.resume(data, name, state) for name, state in states.items()},
        }
    for name, content in records.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


def load(release, name):
    return json.loads((RELEASES / release / f"{name}.json").read_text())


def list_releases():
    return sorted(path.name for path in RELEASES.iterdir())


if __name__ == "__main__":
    if (RELEASES / sf.__version__).exists():
        sys.exit(
            f"{sf.__version__} is already recorded, and a record never changes. Raise the version first."
        )
    record(RELEASES / sf.__version__)
