"""The names and the files that a docstring's example may take for granted."""

import io
import itertools
import os
import tempfile
import wave
import zipfile
from fractions import Fraction

import numpy as np
import PIL.Image

import streamfmt as sf

PICTURE = PIL.Image.new("RGB", (8, 8), "orange")


def samples():
    sound, archive = io.BytesIO(), io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(160))
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("notes.txt", "hello")
    image = sf.Image(PICTURE, format="gif")  # which is also a video of one frame
    files = {"image": image, "video": image.data, "audio": sound.getvalue(), "archive": archive.getvalue()}
    for number in range(20):
        tokens = np.arange(500, dtype=np.uint16)
        yield {**files, "label": number % 4, "text": "A Cat", "tokens": tokens}


def write(url, rows):
    with sf.Writer(url) as writer:
        for row in rows:
            writer.write(row)
    return sf.StreamingDataset(url)


def fill_bucket():
    write("s3://bucket/photos", samples())
    write("s3://bucket/latents", ({"latent": np.zeros(4)} for _ in samples()))
    write("s3://bucket/train", [{"input_ids": np.arange(4), "labels": np.arange(4)}] * 4)


def make(docstring):
    """Enter a new folder with some files, and return the names. Slow ones come only if they are mentioned."""
    os.chdir(tempfile.mkdtemp(dir="."))
    PICTURE.save("cat.jpg")
    for month in ("january", "february"):
        write(f"data/{month}", itertools.islice(samples(), 2))
    ds = write("data/photos", samples())
    names = {
        **{"sf": sf, "np": np, "numpy": np, "zipfile": zipfile, "Fraction": Fraction},
        **{"url": "data/photos", "ds": ds, "web": ds, "code": ds, "chats": ds, "pil_image": PICTURE},
        "writer": sf.Writer("data/new"),
        "loader": sf.StreamingDataLoader(ds.pack(2048), 1),
        "checkpoint": {},
        "encode": lambda images: np.zeros((len(images), 4)),
        "augment": lambda sample: sample,
    }
    if "accelerator" in docstring:
        from accelerate import Accelerator

        names["accelerator"] = Accelerator(cpu=True)
    if "Trainer" in docstring:
        from transformers import GPT2Config, GPT2LMHeadModel, Seq2SeqTrainer, TrainingArguments

        names["Seq2SeqTrainer"] = Seq2SeqTrainer
        names["model"] = GPT2LMHeadModel(GPT2Config(n_embd=4, n_layer=1, n_head=1))
        names["args"] = TrainingArguments("run", max_steps=1, use_cpu=True)
    return names
