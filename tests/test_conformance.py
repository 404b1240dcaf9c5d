"""The committed vectors, which an earlier release wrote, still mean what they meant."""

import io
import json
import subprocess
import sys
import tracemalloc

import PIL.Image
import pytest

import streamfmt as sf
from spec import reader as spec_reader
from spec.vectors.tools import damaged, valid
from spec.vectors.tools.generate import VECTORS, generate, open_loader
from spec.vectors.tools.notation import notate, register_fraction
from streamfmt import errors
from streamfmt.format import types, values
from streamfmt.format.blocks import parse_header
from streamfmt.reading import StoredTable, verify
from streamfmt.storage.store import Store
from testbed.servers import HttpServer
from tests.support.folders import read

ERRORS = {
    "corrupt": errors.CorruptDataError,
    "newer": errors.FormatVersionError,
    "missing": errors.NotFoundError,
}


def load(group):
    return {path.stem: json.loads(path.read_bytes()) for path in sorted((VECTORS / group).glob("*.json"))}


VALID, DAMAGED, STATES = load("valid"), load("damaged"), load("states")


def text(notation):
    """As JSON, in which true is not 1."""
    return json.dumps(notation, sort_keys=True)


def with_images_opened(notation):
    if isinstance(notation, dict) and list(notation) == ["image"]:
        return notate(PIL.Image.open(io.BytesIO(bytes.fromhex(notation["image"]))))
    if isinstance(notation, dict):
        return {key: with_images_opened(item) for key, item in notation.items()}
    return list(map(with_images_opened, notation)) if isinstance(notation, list) else notation


def summary(folder):
    """What the index says of the samples, apart from how they are compressed."""
    contents = StoredTable(Store(folder)).contents
    columns = [(key, own.types, own.shape, own.raw_bytes) for key, own in contents.columns.items()]
    return contents.forms, columns, {key: counts.tolist() for key, counts in contents.elements.items()}


@pytest.fixture(scope="module")
def vector_server():
    with HttpServer(VECTORS) as server:
        yield server


@pytest.fixture(autouse=True)
def codec():
    register_fraction()


@pytest.mark.parametrize("name", VALID)
def test_every_version_of_a_valid_vector_reads_as_expected(name):
    folder = VECTORS / "valid" / name
    assert sf.StreamingDataset(folder).version == VALID[name]["versions"][-1]["version"]
    for expected in VALID[name]["versions"]:
        dataset = sf.StreamingDataset(folder, version=expected["version"])
        assert (dataset.fingerprint, dataset.metadata) == (expected["fingerprint"], expected["metadata"])
        samples = with_images_opened(expected["samples"])
        assert text(notate(list(dataset))) == text(samples)
        assert text(notate([dataset[index] for index in range(len(dataset))[::-7]])) == text(samples[::-7])
        assert text(notate(read(folder, expected["version"]))) == text(expected["samples"])


@pytest.mark.parametrize("name", VALID)
def test_a_valid_vector_reads_the_same_from_a_web_server(name, vector_server):
    if name == "unannounced":  # only a listing could find its newest version
        dataset = sf.StreamingDataset(f"{vector_server.url}/valid/{name}", version=1)
    else:
        dataset = sf.StreamingDataset(f"{vector_server.url}/valid/{name}")
    assert text(notate(list(dataset))) == text(with_images_opened(VALID[name]["versions"][-1]["samples"]))


@pytest.mark.parametrize("name", VALID)
def test_verify_finds_no_damage_in_a_valid_vector(name):
    faults = verify(Store(VECTORS / "valid" / name)).faults
    assert faults == ({"index.json": "is missing"} if name == "unannounced" else {})


@pytest.mark.parametrize("name", VALID)
def test_the_reader_made_from_the_spec_reads_a_valid_vector(name):
    folder, versions = VECTORS / "valid" / name, VALID[name]["versions"]
    for number, expected in [(None, versions[-1]), *enumerate(versions, 1)]:
        assert text(list(spec_reader.read_samples(folder, number))) == text(expected["samples"])


def test_the_reader_made_from_the_spec_needs_nothing_of_streamfmt():
    script = "import runpy, sys; sys.modules['streamfmt'] = None; "
    script += "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    command = [sys.executable, "-c", script, spec_reader.__file__, VECTORS / "valid/tuples"]
    lines = subprocess.run(command, check=True, capture_output=True).stdout.splitlines()
    assert list(map(json.loads, lines)) == VALID["tuples"]["versions"][0]["samples"]


@pytest.mark.parametrize("name", VALID)
def test_writing_the_same_samples_again_gives_the_same_fingerprint(name, tmp_path):
    for commit, expected in zip(valid.cases()[name].commits, VALID[name]["versions"], strict=True):
        valid.write(tmp_path, *commit)
        assert sf.StreamingDataset(tmp_path).fingerprint == expected["fingerprint"]
        assert text(list(spec_reader.read_samples(tmp_path))) == text(expected["samples"])
    assert summary(tmp_path) == summary(VECTORS / "valid" / name)


def test_the_valid_vectors_cover_every_kind_coding_and_cut():
    kinds, layouts = set(), set()
    for name in VALID:
        contents = StoredTable(Store(VECTORS / "valid" / name)).contents
        for number, (rows, size, header_size, _, _) in enumerate(contents.blocks.tolist()):
            chunk, start = contents.place_of(number)
            data = (VECTORS / "valid" / name / "chunks" / contents.chunk_name(chunk)).read_bytes()
            for segment in parse_header(data[start:][:header_size], rows, size).values():
                kinds |= {kind[:2] if kind.kind == "tensor" else kind.kind for kind in segment.types}
                coding = {None: "raw", "": "zstd"}.get(segment.coding, "dictionary")
                cut = "wide" if segment.frame_per_value else "narrow" if len(segment.frames) == 1 else "cut"
                layouts.add((coding, cut))
    tensors = {("tensor", name) for name in types.TENSOR_DTYPES}
    assert kinds == {*types._PLAIN_KINDS, *values._DECODERS, "codec", *tensors} - {"tensor"}
    assert layouts >= {
        ("dictionary", "wide"),
        *((c, cut) for c in ("raw", "zstd") for cut in ("narrow", "wide", "cut")),
    }


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_vector_gives_its_error_in_little_memory(name):
    expected = DAMAGED[name]
    tracemalloc.start()
    try:
        with pytest.raises(ERRORS[expected["error"]]) as caught:
            list(sf.StreamingDataset(VECTORS / "damaged" / name))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (expected["file"] or "Sample 0") in str(caught.value)
    assert peak < 8 << 20


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("name", ["dataset", "mixture"])
def test_a_saved_state_resumes_with_the_same_samples(name, batch_size):
    saved = STATES[name]
    loader = open_loader(VECTORS, saved, batch_size)
    loader.load_state_dict(saved["state"])
    assert [sample for batch in loader for sample in batch] == saved["rest_of_epoch"]
    assert [sample for batch in loader for sample in batch] == saved["next_epoch"]


def test_every_case_is_committed_and_the_vectors_stay_small():
    assert (set(VALID), set(DAMAGED)) == (set(valid.cases()), set(damaged.cases()))
    files = [path for group in ("valid", "damaged", "states") for path in (VECTORS / group).rglob("*")]
    assert sum(path.stat().st_size for path in files if path.is_file()) < 400_000


def test_the_generator_adds_only_what_is_absent(tmp_path):
    kept = [f"valid/{name}" for name in VALID if name != "tuples"]
    kept += [*(f"damaged/{name}" for name in DAMAGED), *(f"states/{name}" for name in STATES)]
    for name in kept:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.json").write_text("mine")
    assert generate(tmp_path) == ["valid/tuples"]
    assert {(tmp_path / f"{name}.json").read_text() for name in kept} == {"mine"}
    assert (tmp_path / "valid/tuples.json").read_bytes() == (VECTORS / "valid/tuples.json").read_bytes()
