"""Small images with a photo's mix of broad shapes and fine detail."""

import functools
import io

import numpy as np
from PIL import Image


@functools.cache
def photo(height, width, seed=0):
    random = np.random.default_rng(seed)
    pixels = np.zeros((height, width, 3))
    for cell, channels, weight in [(40, 3, 0.6), (8, 1, 0.3), (2, 1, 0.1)]:
        noise = random.integers(0, 256, (height // cell + 2, width // cell + 2, channels), np.uint8)
        layer = Image.fromarray(noise.repeat(3 // channels, axis=2)).resize((width, height), Image.BICUBIC)
        pixels += weight * np.asarray(layer)
    return Image.fromarray(pixels.astype(np.uint8))


def encoded(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **({"quality": 90} if format == "JPEG" else {}), **options)
    return file.getvalue()
