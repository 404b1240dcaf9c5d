"""Trains a small convolutional network on random crops of JPEG files, which it reads from S3.

    pip install ".[images]"
    python examples/image_classifier.py s3://bucket/pictures [--source FOLDER]

FOLDER has a folder of images for each class. Without it, pictures of three patterns are drawn. For MinIO or
another S3 server than AWS, set AWS_ENDPOINT_URL. A local path works too.
"""

import argparse
import shutil
import subprocess
import sysconfig

import numpy as np
import torch
from PIL import Image
from torch import nn

import streamfmt as sf

STREAMFMT = shutil.which("streamfmt", path=sysconfig.get_path("scripts")) or "streamfmt"
PATTERNS = ["rows", "columns", "checks"]
SIZE = 32


def write_patterns(url, count):
    """Store pictures of several sizes, each with one pattern in two random colours."""
    random = np.random.default_rng(0)
    with sf.Writer(url, mode="overwrite", metadata={"classes": PATTERNS}) as writer:
        for number in range(count):
            rows, columns = np.indices(random.integers(64, 128, 2)) // random.integers(6, 12) % 2
            label = number % len(PATTERNS)
            colours = random.integers([[0], [156]], [[100], [256]], (2, 3), np.uint8)
            picture = Image.fromarray(colours[[rows, columns, rows ^ columns][label]])
            writer.write({"image": sf.Image(picture, format="jpeg"), "label": label})


def open_splits(url):
    """Return nine tenths with random crops, and the rest with centre crops. Both splits have one seed."""
    random_crop = sf.DecodeImage(SIZE, crop="random", flip=True, scale=(0.3, 1))
    center_crop = sf.DecodeImage(SIZE, crop="center", crop_fraction=0.875)
    train, _ = sf.StreamingDataset(url, ["image", "label"], decode={"image": random_crop}).split([0.9, 0.1])
    _, test = sf.StreamingDataset(url, ["image", "label"], decode={"image": center_crop}).split([0.9, 0.1])
    return train, test


def network(classes):
    layers = []
    for inputs, outputs in [(3, 16), (16, 32), (32, 64)]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2), nn.GroupNorm(4, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url", help="where the dataset is written, replacing any that is there")
    parser.add_argument("--source", help="a folder of your own images")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    if args.source:
        options = ["--mode=overwrite", f"--max-side={4 * SIZE}"]
        subprocess.run([STREAMFMT, "convert", args.source, args.url, *options], check=True)
    else:
        write_patterns(args.url, 600)

    train, test = open_splits(args.url)
    torch.manual_seed(0)
    model = network(len(train.metadata["classes"]))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    loader = sf.StreamingDataLoader(train, batch_size=32, shuffle=True)
    for epoch in range(args.epochs):
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["image"] / 127.5 - 1), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}, waited {loader.stats()['wait_seconds']:.2f} s so far")

    correct = 0
    with torch.no_grad():
        for batch in sf.StreamingDataLoader(test, batch_size=256):
            correct += (model(batch["image"] / 127.5 - 1).argmax(1) == batch["label"]).sum().item()
    print(f"accuracy {correct / len(test):.3f} on {len(test)} samples")


if __name__ == "__main__":
    main()
