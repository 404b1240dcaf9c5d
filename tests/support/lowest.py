"""Prints the oldest release that pyproject.toml allows of each dependency, for `make test-lowest`."""

import tomllib
from pathlib import Path

EXTRAS = ("arrow", "azure", "gcs", "hf", "images", "tokenizers")

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = [line for extra in EXTRAS for line in project["optional-dependencies"][extra]]
    for line in project["dependencies"] + extras:
        if not line.startswith("torch"):  # the Makefile's TORCH chooses that
            print(line.replace(">=", "=="))
