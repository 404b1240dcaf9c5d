"""Stores latents beside images of many shapes, and trains a denoiser on batches of one aspect ratio.

    pip install ".[images]"
    python examples/bucketed_latents.py FOLDER

FOLDER is a path or a URL. It gets made-up pictures and their latents, replacing any that are there.
"""

import argparse
from collections import Counter

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import nn

import streamfmt as sf

BUCKETS = {"tall": (48, 80), "square": (64, 64), "wide": (80, 48)}  # width and height, of about one area
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ENCODER = nn.AvgPool2d(8).to(DEVICE)  # stands in for a trained autoencoder


def write_pictures(url, count):
    """Store JPEG files of random sizes, each a smooth blend of four colours."""
    random = np.random.default_rng(0)
    with sf.Writer(url, mode="overwrite") as writer:
        for number in range(count):
            corners = Image.fromarray(random.integers(0, 256, (2, 2, 3), np.uint8))
            picture = corners.resize(random.integers(60, 160, 2).tolist(), Image.Resampling.BILINEAR)
            writer.write({"image": sf.Image(picture, format="jpeg"), "caption": f"picture {number}"})


def nearest_bucket(image):
    ratio = image.width / image.height
    return min(BUCKETS, key=lambda name: abs(np.log(ratio * BUCKETS[name][1] / BUCKETS[name][0])))


@torch.no_grad()
def encode(batch):
    """Return each image's bucket and latent. The images of one bucket go through the encoder together."""
    buckets = [nearest_bucket(image) for image in batch["image"]]
    latents = {}
    for name in set(buckets):
        rows = [row for row, bucket in enumerate(buckets) if bucket == name]
        crops = [ImageOps.fit(batch["image"][row].convert("RGB"), BUCKETS[name]) for row in rows]
        pixels = torch.from_numpy(np.stack(crops)).to(DEVICE).permute(0, 3, 1, 2) / 127.5 - 1
        latents.update(zip(rows, ENCODER(pixels).half().cpu()))
    return {"bucket": buckets, "latent": [latents[row] for row in range(len(buckets))]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--pictures", type=int, default=400)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    write_pictures(f"{args.folder}/pictures", args.pictures)

    pictures = sf.StreamingDataset(f"{args.folder}/pictures")
    latents = pictures.compute(encode, f"{args.folder}/latents", ["image"], batch_size=64, mode="overwrite")
    # Training needs the captions and the latents, so it reads no image.
    train = sf.StreamingDataset(f"{args.folder}/pictures", ["caption"]).zip(latents)

    torch.manual_seed(0)
    model = nn.Conv2d(3, 3, 3, padding=1).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = sf.StreamingDataLoader(train, 16, shuffle=True, group_by="bucket", collate_fn=sf.collate)
    for epoch in range(args.epochs):
        shapes, losses = Counter(), []
        for batch in loader:
            clean = batch["latent"].to(DEVICE).float()  # [rows, 3, height, width] of this step's bucket
            noise = torch.randn_like(clean)
            loss = nn.functional.mse_loss(model(clean + noise), noise)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            shapes["{} x {}".format(*clean.shape[2:])] += len(clean)
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}, latents by shape {dict(sorted(shapes.items()))}")


if __name__ == "__main__":
    main()
