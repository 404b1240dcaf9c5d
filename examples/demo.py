"""The main job in a minute: convert, mix, train, stop, resume with other workers, and compare.

    make demo

It needs only streamfmt itself, and reads the files of Python's own standard library.
"""

import json
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import nn

import streamfmt as sf

STREAMFMT = shutil.which("streamfmt", path=sysconfig.get_path("scripts")) or "streamfmt"
WEIGHTS = {"code": 0.7, "prose": 0.3}
STEPS, STOP, BATCH_SIZE, WIDTH = 200, 120, 50, 48


def convert(folder):
    """Make a dataset of the library's source code and one of the language reference, a paragraph a sample."""
    with open(folder / "reference.jsonl", "w", encoding="utf-8") as file:
        for topic, page in topics.items():
            for text in filter(str.strip, page.split("\n\n")):
                print(json.dumps({"topic": topic, "text": text}), file=file)
    library = sysconfig.get_path("stdlib")
    for arguments in (
        [f"{library}/*.py", "code", "--format=text", "--split=paragraph", "--encoding=utf-8"],
        ["reference.jsonl", "prose"],
    ):
        print(f"$ streamfmt convert {' '.join(arguments)}", flush=True)
        subprocess.run([STREAMFMT, "convert", *arguments], cwd=folder, check=True)


def first_bytes(sample):
    text = " ".join(sample["text"].split()).encode()[:WIDTH]
    return np.array(list(text.ljust(WIDTH, b"\0")))


class Run:
    """A model that predicts the next byte from the last three, and all that its checkpoint holds."""

    def __init__(self, folder, num_workers):
        sources = {name: sf.StreamingDataset(folder / name, ["text"], first_bytes) for name in WEIGHTS}
        mix = sf.CombinedStreamingDataset(sources, WEIGHTS, epoch_size=STEPS * BATCH_SIZE)
        self.loader = sf.StreamingDataLoader(mix, BATCH_SIZE, shuffle=True, num_workers=num_workers)
        torch.manual_seed(0)
        layers = [nn.Embedding(256, 16), nn.Flatten(), nn.Linear(3 * 16, 64), nn.ReLU(), nn.Linear(64, 256)]
        self.model = nn.Sequential(*layers)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.parts = {"loader": self.loader, "model": self.model, "optimizer": self.optimizer}

    def train(self, stop=STEPS, report=True):
        """Train up to step `stop`, and return the batches."""
        batches = []
        for batch in self.loader:
            runs = batch.unfold(1, 4, 1).flatten(0, 1)  # [runs of 4 bytes, 4]
            loss = nn.functional.cross_entropy(self.model(runs[:, :3]), runs[:, 3], ignore_index=0)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            batches.append(batch)
            step = len(self.loader) - self.loader.remaining
            if report and (len(batches) == 1 or step % 40 == 0):
                text = bytes(batch[0].tolist()).rstrip(b"\0").decode("ascii", "ignore")
                print(f"  step {step:3}   loss {loss.item():.2f}   {text}")
            if step == stop:
                break
        return batches


def main(folder):
    torch.set_num_threads(1)  # sums in one order, so that weights can be compared bit for bit
    print("1. Convert two datasets\n")
    convert(folder)

    print(f"\n2. Train on their mixture with 2 workers, and stop after {STOP} of {STEPS} steps\n")
    first = Run(folder, num_workers=2)
    batches = first.train(STOP)
    torch.save({name: part.state_dict() for name, part in first.parts.items()}, folder / "checkpoint.pt")
    print(f"\n  weights {WEIGHTS}, samples drawn {first.loader.stats()['samples_per_source']}")
    print(f"  the loader's state is {len(json.dumps(first.loader.state_dict()))} bytes of JSON")

    print("\n3. Resume from the checkpoint with 3 workers\n")
    second = Run(folder, num_workers=3)
    for name, state in torch.load(folder / "checkpoint.pt").items():
        second.parts[name].load_state_dict(state)
    batches += second.train()

    print("\n4. Compare with a run that has no workers and never stops\n")
    unbroken = Run(folder, num_workers=0)
    expected = unbroken.train(report=False)
    equal = sum(map(torch.equal, batches, expected))
    same_weights = all(map(torch.equal, second.model.parameters(), unbroken.model.parameters()))
    print(f"  batches: {equal} of {len(expected)} are identical")
    print(f"  final weights: {'identical' if same_weights else 'different'}")
    if not (same_weights and equal == len(expected) == len(batches)):
        raise SystemExit("The resumed run differs from the unbroken one.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
