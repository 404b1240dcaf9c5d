"""Trains a small speaker classifier on sounds of very different lengths, in batches of 20 seconds.

    pip install ".[media]"
    python examples/speech_by_seconds.py FOLDER

FOLDER is a path or a URL. It gets made-up recordings and their lengths, replacing any that are there.
"""

import argparse
import io
import wave

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import streamfmt as sf

RATE, FRAME = 8000, 128
PITCHES = [120, 250, 400]  # one for each speaker
BATCH_SECONDS = 20


def write_recordings(url, count):
    """Store WAV files of a quarter of a second to four seconds, each a noisy hum at its speaker's pitch."""
    random = np.random.default_rng(0)
    with sf.Writer(url, mode="overwrite") as writer:
        for number in range(count):
            speaker = number % len(PITCHES)
            times = np.arange(int(RATE * np.clip(random.lognormal(0, 0.6), 0.25, 4))) / RATE
            hum = np.sin(2 * np.pi * PITCHES[speaker] * times) + random.normal(0, 0.3, len(times))
            with wave.open(file := io.BytesIO(), "wb") as sound:
                sound.setparams((1, 2, RATE, 0, "NONE", ""))
                sound.writeframes((8000 * hum).astype("<i2"))
            writer.write({"audio": file.getvalue(), "speaker": speaker})


def measure(batch):
    return {"seconds": [len(sound) / RATE for sound in batch["audio"]]}


def spectra(sounds):
    """Return [rows, frames, bins], padded to the longest sound, and [rows, frames]: which frames are real."""
    frames = pad_sequence(sounds, batch_first=True).unfold(1, FRAME, FRAME)
    counts = torch.tensor([len(sound) // FRAME for sound in sounds])
    return torch.fft.rfft(frames).abs().log1p(), torch.arange(frames.shape[1]) < counts[:, None]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--recordings", type=int, default=600)
    args = parser.parse_args()
    write_recordings(f"{args.folder}/speech", args.recordings)

    speech = sf.StreamingDataset(f"{args.folder}/speech", decode={"audio": sf.DecodeAudio(RATE)})
    seconds = speech.compute(measure, f"{args.folder}/seconds", columns=["audio"], mode="overwrite")
    train, test = speech.zip(seconds).split([0.9, 0.1])

    torch.manual_seed(0)
    model = nn.Linear(FRAME // 2 + 1, len(PITCHES))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = sf.StreamingDataLoader(train, shuffle=True, length="seconds", max_batch_length=BATCH_SECONDS)
    real = padded = 0
    for batch in loader:
        features, mask = spectra(batch["audio"])
        speakers = batch["speaker"][:, None].expand_as(mask)
        # Steps differ in size. Dividing the sum by a constant gives every frame the same weight.
        loss = nn.functional.cross_entropy(model(features[mask]), speakers[mask], reduction="sum")
        optimizer.zero_grad()
        (loss / (BATCH_SECONDS * RATE / FRAME)).backward()
        optimizer.step()
        real, padded = real + mask.sum().item(), padded + mask.numel()
    print(f"{len(loader)} steps, in which {real / padded:.1%} of the frames were real")

    correct = 0
    with torch.no_grad():
        for batch in sf.StreamingDataLoader(test, length="seconds", max_batch_length=BATCH_SECONDS):
            features, mask = spectra(batch["audio"])
            votes = (model(features).log_softmax(2) * mask[..., None]).sum(1)
            correct += (votes.argmax(1) == batch["speaker"]).sum().item()
    print(f"accuracy {correct / len(test):.3f} on {len(test)} samples")


if __name__ == "__main__":
    main()
