"""Paths, links, permissions and failures of the local disk."""

import errno
import os
import pickle
import re
import signal
import stat
import sys
from pathlib import Path

import numpy as np
import pytest

from tensorrt_lite import errors, io
from tests.support import run_python

pytestmark = pytest.mark.not_core


@pytest.fixture(autouse=True)
def in_an_empty_folder_with_no_clients(tmp_path, monkeypatch):
    """No emulator runs here, so a path that is wrongly let through must not reach a client."""
    monkeypatch.chdir(tmp_path)
    for package in ("s3fs", "gcsfs"):
        monkeypatch.setitem(sys.modules, package, None)


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def permissions(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("hdfs://host/file", "unknown scheme.*file, memory, s3, gs"),
        ("gcs://bucket/file", "Did you mean 'gs'"),
        ("s3://", "names no bucket"),
        ("s3://bucket/a?versionId=1", "cut the name short"),
        (Path("gs://bucket/file"), "lost a slash"),
        ("file://relative", "absolute"),
        ("", "empty"),
        ("a\0", "null"),
        (b"file", "got bytes"),
        (3, "got int"),
    ],
)
def test_a_bad_path_is_refused(path, message):
    for call in (io.read, io.exists, io.rmtree):
        with pytest.raises((errors.ArgumentError, errors.ArgumentTypeError), match=f"io.{call.__name__}: .*{message}"):
            call(path)


def test_bad_arguments_leave_nothing():
    for options in [{"mode": "ab"}, {"mode": "r+"}, {"mode": "w", "encoding": "none"}, {"mode": "w", "newline": "x"}]:
        with pytest.raises(errors.ArgumentError, match=r"io\.open"):
            io.open("file", **options)
    with pytest.raises(errors.ArgumentTypeError, match="got int"):
        io.write("file", 5)
    with pytest.raises(errors.ArgumentError, match="contiguous"):
        io.write("file", np.arange(4)[::2])
    with pytest.raises(errors.PathNotFoundError, match="'missing/file'"):
        io.write("missing/file", b"")
    assert os.listdir() == []


@pytest.mark.parametrize(("scheme", "extra"), [("s3", "s3"), ("gs", "gcs")])
def test_a_missing_client_names_its_extra(scheme, extra):
    with pytest.raises(ImportError, match=re.escape(f"tensorrt-lite[{extra}]")):
        io.exists(f"{scheme}://bucket/file")


def test_spellings_of_a_path(tmp_path):
    io.write(Path("a%20b"), b"1")
    assert io.read(f"file://{tmp_path}/a%20b") == io.read(tmp_path / "a%20b") == b"1"
    assert (io.glob("a*"), io.glob(f"file://{tmp_path}/a*")) == (["a%20b"], [f"file://{tmp_path}/a%20b"])
    io.write(longest := "漢" * 85, b"2")
    assert Path(longest).read_bytes() == b"2"


def test_the_data_is_synced_before_the_rename_and_the_folder_after(monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda file: seen.append((os.fstat(file), os.path.exists("file"))))
    io.write("file", b"123")
    (data, named_early), (folder, named_late) = seen
    assert (data.st_size, named_early, folder.st_ino, named_late) == (3, False, os.stat(".").st_ino, True)


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failed_commit_leaves_the_old_file(step, monkeypatch):
    io.write("file", b"old")
    monkeypatch.setattr(os, step, failing(errno.ENOSPC))
    with pytest.raises(errors.StorageError, match="'file': No space left") as caught:
        io.write("file", b"new")
    assert (caught.value.errno, os.listdir(), io.read("file")) == (errno.ENOSPC, ["file"], b"old")


def test_neither_a_full_disk_nor_a_kill_harms_the_old_file(tmp_path):
    io.write("file", b"old")
    code = """
        import os, resource, signal
        from tensorrt_lite import io
        resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))
        file = io.open("file", "wb")
        for step in (lambda: file.write(bytes(200_000)), lambda: file.write(b"1"), file.close):
            try:
                step()
            except Exception as error:
                print(type(error).__name__, *os.listdir(), flush=True)
        file = io.open("file", "wb")
        file.write(bytes(100_000))
        os.kill(os.getpid(), signal.SIGKILL)
    """
    result = run_python(code, cwd=tmp_path, env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert result.stdout.splitlines() == ["StorageError file", "StateError file", "StateError file"]
    (left,) = io.glob(".file.*.tmp")
    assert (io.stat(left).size, io.read("file")) == (100_000, b"old")


def test_permissions_are_those_of_a_plain_write():
    Path("plain").write_bytes(b"")
    io.write("file", b"")
    assert permissions("file") == permissions("plain")
    for mode in (0o777, 0o600):
        os.chmod("file", mode)
        io.write("file", b"new")
        assert permissions("file") == mode
    io.copy("file", "copy")
    assert permissions("copy") == 0o600


def test_what_may_not_be_written_is_not_replaced(monkeypatch):
    os.mkfifo("pipe")
    with pytest.raises(errors.StorageError, match="a pipe"):
        io.write("pipe", b"")
    io.write("file", b"old")
    # Root may write to any file.
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(PermissionError):
        io.write("file", b"new")
    assert (io.read("file"), Path("pipe").is_fifo()) == (b"old", True)


def test_a_write_goes_through_a_link():
    io.makedirs("elsewhere")
    os.symlink("elsewhere/file", "link")
    with pytest.raises(FileExistsError):
        io.open("link", "xb")
    for content in (b"first", b"second"):
        io.write("link", content)
        assert (os.readlink("link"), io.read("elsewhere/file")) == ("elsewhere/file", content)
    for transfer in (io.copy, io.rename):
        with pytest.raises(errors.ArgumentError, match="same file"):
            transfer("link", "elsewhere/file", overwrite=True)
    io.remove("link")
    assert (os.listdir(), io.read("elsewhere/file")) == (["elsewhere"], b"second")


@pytest.mark.parametrize("root", ["tree", "tree/link", "tree/link/", "tree/link/."])
def test_rmtree_never_follows_a_link(root):
    io.makedirs("precious")
    io.write("precious/file", b"kept")
    io.makedirs("tree")
    for name, target in {"link": "../precious", "dangling": "nowhere", "loop": "."}.items():
        os.symlink(target, f"tree/{name}")
    assert (io.glob("tree/**/l*"), io.glob("tree/l*/file")) == (["tree/link", "tree/loop"], ["tree/link/file"])
    io.rmtree(root)
    assert not os.path.lexists("tree/link")
    assert (io.read("precious/file"), io.exists("tree")) == (b"kept", root != "tree")


def test_rmtree_goes_on_and_reports_what_is_left(monkeypatch):
    for name in ["tree/a/stuck", "tree/a/free", "tree/b/free", "tree/free"]:
        io.makedirs(os.path.dirname(name))
        io.write(name, b"")
    unlink = os.unlink
    with monkeypatch.context() as patch, pytest.raises(errors.RemovalError, match="3 of the paths") as caught:
        patch.setattr(
            os, "unlink", lambda name, **kw: (failing(errno.EPERM) if "stuck" in name else unlink)(name, **kw)
        )
        io.rmtree("tree")
    assert "'tree/a/stuck': Operation not permitted" in str(caught.value)
    remaining = pickle.loads(pickle.dumps(caught.value)).remaining
    assert sorted(remaining) == ["tree", *io.glob("tree/**")] == ["tree", "tree/a", "tree/a/stuck"]
    assert isinstance(remaining["tree/a/stuck"], PermissionError)


def test_a_folder_is_renamed_only_to_a_free_local_name():
    io.makedirs("one/inner")
    io.makedirs("empty")
    with pytest.raises(errors.PathExistsError):
        io.rename("one", "empty")
    with pytest.raises(errors.PathKindError, match="cannot overwrite"):
        io.rename("one", "empty", overwrite=True)
    with pytest.raises(errors.PathKindError, match="one by one"):
        io.rename("one", "memory://one")
    io.rename("one", "two")
    assert io.glob("**") == ["empty", "two", "two/inner"]


def test_a_file_system_without_links_and_a_move_to_another(monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    with pytest.raises(errors.PathExistsError), io.open("file", "xb"), io.open("file", "xb") as early:
        early.write(b"early")
    replace = os.replace
    monkeypatch.setattr(os, "replace", lambda old, new: (failing(errno.EXDEV) if old == "file" else replace)(old, new))
    io.rename("file", "moved")
    assert (os.listdir(), io.read("moved")) == (["moved"], b"early")


def test_rmtree_needs_a_folder_by_its_own_name(tmp_path, monkeypatch):
    (tmp_path / "run/logs").mkdir(parents=True)
    (tmp_path / "link").symlink_to("run/logs")
    monkeypatch.chdir(tmp_path)
    for path in (".", "run/logs/..", "link/.."):
        with pytest.raises(errors.ArgumentError, match="by its own name"):
            io.rmtree(path)
    assert io.listdir("run") == ["logs"]
    io.rmtree("run/logs/../../run")
    assert io.listdir(".") == ["link"]


def test_rename_refuses_a_move_into_or_onto_itself(tmp_path):
    io.write(tmp_path / "a", b"1")
    os.link(tmp_path / "a", tmp_path / "b")
    with pytest.raises(errors.ArgumentError, match="the same file"):
        io.rename(tmp_path / "a", tmp_path / "b", overwrite=True)
    with pytest.raises(errors.ArgumentError, match="into itself"):
        io.rename(tmp_path, tmp_path / "inner")
    assert io.listdir(tmp_path) == ["a", "b"]
