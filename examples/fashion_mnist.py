"""Converts Fashion-MNIST from PNG files, and trains a classifier on it through a cache that cannot hold it.

    sudo apt-get install dataset-fashion-mnist
    pip install ".[images]"
    python examples/fashion_mnist.py s3://bucket/fashion-mnist

For another S3 server than AWS, set AWS_ENDPOINT_URL. A local path works too, and needs no cache.
Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research, under the MIT licence.
"""

import argparse
import gzip
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import streamfmt as sf

STREAMFMT = shutil.which("streamfmt", path=sysconfig.get_path("scripts")) or "streamfmt"
CLASSES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]


def write_png_files(source, prefix, folder):
    """Unpack one split's idx files into a folder for each class."""
    images = gzip.decompress((source / f"{prefix}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((source / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())[8:]
    for name in CLASSES:
        (folder / name).mkdir(parents=True)
    for number, pixels in enumerate(np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)):
        Image.fromarray(pixels).save(folder / CLASSES[labels[number]] / f"{number:05}.png")


def to_tensors(sample):
    return np.asarray(sample["image"], np.float32)[None] / 255, sample["label"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url", help="where train/ and test/ are written, replacing any datasets there")
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--max-cache-size", default="16MiB")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()
    if not args.source.is_dir():
        parser.error(f"{args.source} does not exist. Install dataset-fashion-mnist, or give --source.")

    with tempfile.TemporaryDirectory() as scratch:
        datasets = []
        for split, prefix in [("train", "train"), ("test", "t10k")]:
            folder, url = Path(scratch, split), f"{args.url.rstrip('/')}/{split}"
            write_png_files(args.source, prefix, folder)
            # The files are sorted by class, so only small blocks let a few open ones hold every class.
            options = ["--mode=overwrite", "--block-bytes=64KiB"]
            subprocess.run([STREAMFMT, "convert", folder, url, *options], check=True)
            cache = {"cache_dir": Path(scratch, "cache"), "max_cache_size": args.max_cache_size}
            datasets.append(sf.StreamingDataset(url, ["image", "label"], to_tensors, **cache))
        train_and_test(*datasets, args.epochs)


def train_and_test(train, test, epochs):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 256), nn.ReLU(), nn.Linear(256, len(CLASSES)))
    loader = sf.StreamingDataLoader(train, batch_size=128, shuffle=True, shuffle_blocks=128, num_workers=2)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=epochs * len(loader))
    for epoch in range(epochs):
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        downloaded = loader.stats()["bytes_downloaded"] / 2**20
        print(f"epoch {epoch}: loss {loss.item():.3f}, {downloaded:.1f} MiB downloaded so far")

    correct = 0
    with torch.no_grad():
        for images, labels in sf.StreamingDataLoader(test, batch_size=500, num_workers=2):
            correct += (model(images).argmax(1) == labels).sum().item()
    print(f"test accuracy: {correct / len(test):.2%} of {len(test):,} images")


if __name__ == "__main__":
    main()
