"""What holds in all four kinds of storage."""

import io as builtin_io
import json
import pickle
import random
import time
import zipfile

import numpy as np
import pytest

from tensorrt_lite import errors, io

pytestmark = pytest.mark.not_core

ODD_NAMES = ["a*", "a?", "[ab]", "a b", " a ", "a#1", "a?generation=1", "a%20b", "100%", "a::b", "a+b&c=d", "é漢", "~"]


def test_what_is_written_is_read(folder):
    array = np.arange(12.0).reshape(3, 4)
    cases = [(bytes(range(256)) + b"\r", None), (b"", None), ("é\n", b"\xc3\xa9\n"), (array, array.tobytes())]
    for data, expected in [*cases, (np.zeros((0, 3)), b"")]:
        io.write(f"{folder}/file", data)
        assert io.read(f"{folder}/file") == (data if expected is None else expected)
    assert io.listdir(folder) == ["file"]


def test_stat_tells_files_from_folders(folder):
    before = time.time()
    io.write(f"{folder}/file", b"12345")
    found = io.stat(f"{folder}/file")
    assert (found.size, found.is_directory) == (5, False)
    assert before - 2 <= found.mtime <= time.time() + 2
    assert (io.stat(folder).size, io.stat(folder + "/").is_directory) == (0, True)
    paths = [folder, f"{folder}/file", f"{folder}/fil", f"{folder}/file/below"]
    assert [io.exists(path) for path in paths] == [True, True, False, False]
    assert [io.isdir(path) for path in paths] == [True, False, False, False]


def test_a_reader_acts_as_a_file_in_memory(folder):
    rng = random.Random(0)
    content = rng.randbytes(3000)
    io.write(f"{folder}/file", content)
    model = builtin_io.BytesIO(content)
    with io.open(f"{folder}/file") as file, io.open(f"{folder}/file") as other:
        assert (file.seekable(), file.writable()) == (True, False)
        for _ in range(12):
            move = rng.choice([(rng.randrange(3100), 0), (-rng.randrange(3000), 2), (7, 1)])
            assert file.seek(*move) == model.seek(*move)
            ours, theirs = np.zeros((2, rng.randrange(200), 2), np.int32)
            assert file.readinto(ours) == model.readinto(theirs)
            assert ours.tobytes() == theirs.tobytes()
            assert (file.readline(), file.read(5), file.tell()) == (model.readline(), model.read(5), model.tell())
        assert (file.read(), file.read(), other.read()) == (model.read(), b"", content)
    with pytest.raises(ValueError, match="closed"):
        file.read()


def test_text_and_other_libraries(folder):
    with io.open(f"{folder}/text", "w", encoding="latin-1", newline="\r\n") as file:
        print("é", file=file)
        json.dump([1], file)
    assert io.read(f"{folder}/text") == b"\xe9\r\n[1]"
    with io.open(f"{folder}/text", "r", encoding="latin-1") as file:
        assert list(file) == ["é\n", "[1]"]
    with io.open(f"{folder}/arrays", "wb") as file:
        np.savez(file, x=np.arange(5))
    with io.open(f"{folder}/arrays") as file:
        assert zipfile.ZipFile(file).testzip() is None
        file.seek(0)
        assert np.load(file)["x"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("mode", ["wb", "w"])
def test_only_a_clean_close_publishes(folder, mode):
    path, new = f"{folder}/file", b"new" if "b" in mode else "new"
    io.write(path, b"old")
    with pytest.raises(KeyboardInterrupt), io.open(path, mode) as file:
        file.write(new * 30000)
        raise KeyboardInterrupt
    file.close()
    file = io.open(path, mode)
    file.write(new)
    with pytest.warns(RuntimeWarning, match="never closed"):
        del file
    assert io.listdir(folder) == ["file"]
    with io.open(path, mode) as file:
        file.write(new)
        file.flush()
        assert io.read(path) == b"old"
    assert io.read(path) == b"new"
    with pytest.raises(ValueError, match="closed"):
        file.write(new)


@pytest.mark.parametrize("content", [b"", b"late"])
def test_of_two_exclusive_writers_the_first_to_close_wins(folder, content):
    path = f"{folder}/file"
    with pytest.raises(errors.PathExistsError), io.open(path, "xb") as late:
        late.write(content)
        with io.open(path, "x") as early:
            early.write("early")
    with pytest.raises(FileExistsError):
        io.open(path, "xb")
    assert (io.read(path), io.listdir(folder)) == (b"early", ["file"])


def test_odd_names_are_plain_names(folder):
    io.write(f"{folder}/a", b"bystander")
    for name in ODD_NAMES:
        io.write(f"{folder}/{name}", name)
    assert io.listdir(folder) == sorted([*ODD_NAMES, "a"])
    for name in ODD_NAMES:
        io.makedirs(f"{folder}/{name}.d")
        io.rename(f"{folder}/{name}", f"{folder}/{name}.d/{name}")
        assert io.listdir(f"{folder}/{name}.d") == [name]
        assert io.read(f"{folder}/{name}.d/{name}") == name.encode()
    for count, name in enumerate(ODD_NAMES, 1):
        io.rmtree(f"{folder}/{name}.d")
        assert len(io.listdir(folder)) == 1 + len(ODD_NAMES) - count
    assert io.read(f"{folder}/a") == b"bystander"


def test_folders(folder):
    assert io.listdir(folder) == []
    for _ in range(2):
        io.makedirs(f"{folder}/a/b/")
    io.write(f"{folder}/a/file", b"")
    io.write(f"{folder}/ab", b"kept")
    assert (io.listdir(folder), io.listdir(f"{folder}/a/"), io.listdir(f"{folder}/a/b")) == (
        ["a", "ab"],
        ["b", "file"],
        [],
    )
    assert io.exists(f"{folder}/a/file")
    io.rmtree(f"{folder}/a")
    assert not io.exists(f"{folder}/a/file")
    assert io.listdir(folder) == ["ab"]
    io.rmtree(f"{folder}/ab")
    io.rmtree(folder)
    assert not io.exists(folder)


def test_glob(folder):
    io.makedirs(f"{folder}/d/e")
    for name in ["a.txt", "b.bin", "*.txt", ".hidden.txt", "d/c.txt", "d/e/f.txt"]:
        io.write(f"{folder}/{name}", b"")
    cases = {
        "*.txt": ["*.txt", "a.txt"],
        "[*].txt": ["*.txt"],
        "[!a*].???": ["b.bin"],
        ".*": [".hidden.txt"],
        "*/c.txt": ["d/c.txt"],
        "*/": ["d"],
        "**/[a-f].txt": ["a.txt", "d/c.txt", "d/e/f.txt"],
        "d/**": ["d/c.txt", "d/e", "d/e/f.txt"],
        "a.txt": ["a.txt"],
        "a.txt/*": [],
        "missing": [],
        "missing/*": [],
    }
    for pattern, names in cases.items():
        assert io.glob(f"{folder}/{pattern}") == [f"{folder}/{name}" for name in names], pattern


@pytest.mark.parametrize("transfer", [io.copy, io.rename])
def test_a_transfer_overwrites_only_on_request(folder, transfer):
    one, two = f"{folder}/one", f"{folder}/two"
    io.write(one, b"1")
    io.write(two, b"22")
    with pytest.raises(errors.PathExistsError, match="two"):
        transfer(one, two)
    with pytest.raises(errors.ArgumentError, match="same file"):
        transfer(one, one + "/", overwrite=True)
    with pytest.raises(errors.PathKindError):
        transfer(one, folder, overwrite=True)
    assert (io.read(one), io.read(two)) == (b"1", b"22")
    transfer(one, two, overwrite=True)
    assert (io.stat(two).size, io.read(two), io.exists(one)) == (1, b"1", transfer is io.copy)


def test_a_file_moves_between_kinds_of_storage(folder, stores, tmp_path):
    io.write(here := f"{folder}/file", b"content")
    for there in [tmp_path / "moved", "memory://moved", "s3://bkt/moved", "gs://bkt/moved"]:
        io.rename(here, there)
        assert io.listdir(folder) == []
        io.copy(there, here)
        io.remove(there)
        assert not io.exists(there)
    assert io.read(here) == b"content"


def test_errors_name_the_function_and_the_path(folder):
    io.write(file := f"{folder}/file", b"kept")
    missing = f"{folder}/missing"
    cases = [
        (call, missing, FileNotFoundError) for call in (io.open, io.read, io.stat, io.listdir, io.remove, io.rmtree)
    ]
    cases += [(call, missing, FileNotFoundError, file) for call in (io.copy, io.rename)]
    cases += [(call, folder, IsADirectoryError) for call in (io.read, io.remove)]
    cases += [(io.write, folder, IsADirectoryError, b""), (io.copy, folder, IsADirectoryError, missing)]
    cases += [(call, file, NotADirectoryError) for call in (io.listdir, io.makedirs)]
    cases += [(io.makedirs, f"{file}/a/b", NotADirectoryError)]
    for call, path, kind, *rest in cases:
        with pytest.raises(kind) as caught:
            call(path, *rest)
        assert isinstance(caught.value, errors.StorageError)
        assert str(caught.value).startswith(f"io.{call.__name__}: {path!r}")
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert (io.listdir(folder), io.read(file)) == (["file"], b"kept")
