"""Writes the MDS shards beside this file with mosaic's own library, from made-up samples.

With `mosaicml-streaming` installed, run from the repository's root: python -m tests.sources.mds.make_shards
"""

import decimal
import io
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

FOLDER = Path(__file__).parent
COLUMNS = {
    "id": "int",
    "text": "str",
    "blob": "bytes",
    "meta": "json",
    "score": "float32",
    "small": "uint8",
    "any_array": "ndarray",
    "tokens": "ndarray:uint16",
    "grid": "ndarray:float16:2,3",
    "huge": "str_int",
    "ratio": "str_float",
    "price": "str_decimal",
    "raw_image": "pil",
    "png": "png",
    "frames": "list[png]",
}


def sample(number):
    image = Image.new("RGB", (3, 2), (number, 2 * number, 7))
    return {
        "id": number,
        "text": f"sample {number} é" * number,
        "blob": bytes(range(number)),
        "meta": {"tags": ["a"] * number, "none": None},
        "score": np.float32(number / 4),
        "small": np.uint8(number),
        "any_array": np.full((1, 300 if number == 2 else 2), -number, ("int8", "float32")[number % 2]),
        "tokens": np.arange(number + 1, dtype=np.uint16),
        "grid": np.full((2, 3), number, np.float16),
        "huge": 2**70 + number,
        "ratio": number / 3,
        "price": decimal.Decimal(f"{number}.10"),
        "raw_image": image,
        "png": image,
        "frames": [image] * (number % 3),
    }


class Trap:
    """Unpickling this creates the file "unpickled"."""

    def __reduce__(self):
        return open, ("unpickled", "w")


def main():
    import streaming

    def write(name, columns, samples, **options):
        shutil.rmtree(FOLDER / name, ignore_errors=True)
        with streaming.MDSWriter(out=str(FOLDER / name), columns=columns, **options) as writer:
            for one in samples:
                writer.write(one)

    write("plain", COLUMNS, map(sample, range(6)), size_limit=2500)
    write("zstd", COLUMNS, map(sample, range(6)), size_limit=2500, compression="zstd")
    write("gz", COLUMNS, map(sample, range(6)), compression="gz")
    write("br", COLUMNS, map(sample, range(3)), compression="br", hashes=["sha1", "xxh64"])
    write("snappy", COLUMNS, map(sample, range(3)), compression="snappy")
    write("pickled", {"id": "int", "thing": "pkl"}, [{"id": 1, "thing": Trap()}])
    photo, file = Image.new("L", (8, 8), 128), io.BytesIO()
    photo.save(file, "JPEG")
    write("jpeg", {"one": "jpeg", "many": "jpeg_array"}, [{"one": photo, "many": [file.getvalue()] * 2}])


if __name__ == "__main__":
    main()
