"""Truncated, altered and oversized files."""

import contextlib
import io
import json
import os
import random
import zipfile

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import tensorrt_lite as rt
from tensorrt_lite._checkpoints import numpy_files
from tensorrt_lite._saving import fields
from tensorrt_lite.errors import FormatError
from tests.checkpoints.support import bits, flip, joined, resealed, split
from tests.checkpoints.test_files import version_1
from tests.saving.fuzzer import NUMBERS, STRANGERS, places

ARRAYS = {"first": np.arange(6.0).reshape(2, 3), "flags": np.array([True, False]), "last": np.arange(3, dtype="i2")}


def load(content, path):
    # Some file systems sync a file that is overwritten.
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    return rt.load(path)


def written(writer, *args, **kwargs):
    writer(file := io.BytesIO(), *args, **kwargs)
    return file.getvalue()


def mutants(content, count):
    rng = random.Random(0)
    for _ in range(count):
        at, size = rng.randrange(len(content)), rng.choice([1, 1, 1, 2, 8])
        new = rng.choice([rng.randbytes(size), bytes(rng.choices(content, k=size)), b"\xff" * size, bytes(size)])
        yield content[:at] + new + content[at + rng.choice([size, size, size, 0]) :]


def test_no_changed_byte_and_no_cut_of_our_file_goes_unnoticed(path):
    rt.save(path, ARRAYS | {"step": 3})
    content = path.read_bytes()
    flipped = [content[:at] + bytes([byte ^ 1 << at % 8]) + content[at + 1 :] for at, byte in enumerate(content)]
    for other in {*flipped, *mutants(content, 400), *(content[:at] for at in range(len(content)))} - {content}:
        with pytest.raises(FormatError, match=r"load: cannot load '.*file.safetensors': .*(damaged|cut short)"):
            load(other, path)


def test_damage_names_the_array_and_changes_nothing(path):
    rt.save(path, {"a": rt.ones(2), "b": rt.ones(2)})
    flip(path)
    like = {"a": rt.Variable([0.0, 0.0]), "b": rt.Variable([0.0, 0.0])}
    with pytest.raises(FormatError, match="the checksum of 'b' does not match"):
        rt.load(path, like)
    assert like["a"].tolist() == [0, 0]


def test_a_newer_file_is_told_from_a_damaged_one(path):
    rt.save(path, 1)
    with pytest.raises(FormatError, match=r"version 2, which is newer .* Upgrade"):
        load(resealed(path.read_bytes(), version="2"), path)


def test_a_wrong_description_with_a_right_checksum_is_refused_or_loads(path):
    rt.save(path, version_1())
    content, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(400):
        document = json.loads(split(content)[0]["__metadata__"]["tensorrt_lite.nest"])
        found = list(places(document))
        (holder, key, _), (donor, other, _) = rng.choices(found, k=2)
        holder[key] = json.loads(json.dumps(rng.choice([*rng.sample(NUMBERS + STRANGERS, 2), donor[other]])))
        try:
            load(resealed(content, nest=json.dumps(document)), path)
            with contextlib.suppress(rt.errors.Error):
                rt.load(path, version_1())
        except FormatError:
            refused += 1
    assert 200 < refused < 400


def test_damaged_safetensors_are_judged_as_the_reference_library_does(path):
    content = safetensors.numpy.save({name: ARRAYS[name] for name in ("first", "last")}, {"by": "another"})
    for other in [*mutants(content, 800), *(content[:at] for at in range(len(content)))]:
        try:
            theirs = {name: rt.asarray(x) for name, x in safetensors.numpy.load(other).items()}
        except safetensors.SafetensorError:
            with pytest.raises(FormatError):
                load(other, path)
        else:
            assert bits(sorted(load(other, path).items())) == bits(sorted(theirs.items()))


@pytest.mark.parametrize("writer", [np.savez, np.savez_compressed])
def test_a_damaged_archive_is_refused_or_has_its_numbers(path, writer):
    content = written(writer, **ARRAYS)
    expected = bits(load(content, path))
    for other in mutants(content, 700):
        with contextlib.suppress(FormatError):
            assert bits(load(other, path)) == expected
    for at in range(0, len(content), 5):
        with pytest.raises(FormatError):
            load(content[:at], path)


def test_a_damaged_npy_is_refused_or_read_as_numpy_reads_it(path):
    content = written(np.save, ARRAYS["first"])
    for other in [*mutants(content, 500), *(content[:at] for at in range(len(content)))]:
        with contextlib.suppress(FormatError):
            assert bits(load(other, path)) == bits(rt.asarray(np.load(path)))


def entry(shape=(1,), offsets=(0, 1), dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def npy(shape):
    return written(np.lib.format.write_array_header_1_0, {"descr": "<f8", "fortran_order": False, "shape": shape})


def zipped(content, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr("x.npy", content)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (b"\xff" * 16, "cut short, or is not a safetensors or NumPy file"),
        (joined(b"[" * 100_000), "nested too deeply"),
        (joined(b'{"a": 1, "a": 2}'), "a name occurs twice"),
        (joined({"a": entry(), "b": entry()}, b"\0"), "'b' does not start where"),
        (joined({"a": entry(offsets=(1, 2))}, b"\0\0"), "'a' does not start where"),
        (joined({"a": entry()}, b"\0\0"), "1 bytes follow"),
        (joined({"a": entry((2**35,), (0, 2**35))}), "cut short: it has"),
        (joined({"a": entry((2**35,))}, b"\0"), "do not fit its shape"),
        (joined({"a": entry((0, 2**62), (0, 0))}), "longer than the limit"),
        (joined({"a": entry((-1, -1))}, b"\0"), "lengths from 0 up"),
        (joined({"a": entry(dtype="BOOL")}, b"\2"), "neither 0 nor 1"),
        (npy((2**35,)), r"is float64\[34359738368\], but has 0 bytes"),
        (b"\x93NUMPY\2\0\xff\xff\xff\xff", "size of the header in bytes is 4,294,967,295"),
        (zipped(npy((2**35,))), "but has 0 bytes"),
        (zipped(npy((0,)), zipfile.ZIP_BZIP2), "not compressed as NumPy does it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_that_claims_too_much_is_refused(path, content, text):
    with pytest.raises(FormatError, match=text):
        load(content, path)


def test_an_oversized_header_is_refused_unread(path):
    path.write_bytes((1 << 36).to_bytes(8, "little"))
    os.truncate(path, 1 << 37)
    with pytest.raises(FormatError, match=f"the limit is {fields.MAX_HEADER_BYTES:,}"):
        rt.load(path)
    path.unlink()


def test_an_archive_that_expands_too_far_is_refused(path, monkeypatch):
    content = written(np.savez_compressed, x=np.zeros(1 << 17))
    assert load(content, path)["x"].size == 1 << 17
    monkeypatch.setattr(numpy_files, "MAX_BYTES_OF_ANY_ARCHIVE", 1 << 20)
    with pytest.raises(FormatError, match="once it is expanded is 1,048,704"):
        load(content, path)


def test_a_pipe_is_not_waited_for(path):
    os.mkfifo(path)
    with pytest.raises(FormatError, match="not a file"):
        rt.load(path)
