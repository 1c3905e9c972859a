"""S3 and GCS: caches, replacement by another writer, large uploads, refusals, threads and forks."""

import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

from tensorrt_lite import errors, io
from tensorrt_lite.io import _caches, _progress
from tensorrt_lite.io._paths import locate
from tests.support import run_python

pytestmark = [pytest.mark.not_core, pytest.mark.parametrize("folder", ["s3", "gs"], indirect=True)]

BLOCK = 1024
OLD, NEW = (random.Random(seed).randbytes(4 * BLOCK) for seed in (0, 1))


@pytest.fixture
def path(folder):
    io.write(f"{folder}/file", OLD)
    return f"{folder}/file"


@pytest.fixture
def client(folder):
    """fsspec's own, whose writes our caches do not hear of."""
    return locate("test", folder).filesystem()


@pytest.fixture
def cached(folder, monkeypatch):
    monkeypatch.setenv("GCS_READ_CACHE_BLOCK_SIZE_MB", str(BLOCK / 2**20))
    monkeypatch.setenv("GCS_READ_CACHE_MAX_SIZE_MB", "1")


@pytest.fixture
def fetches(folder, monkeypatch):
    """The ranges that are asked of the store."""
    kind, seen = type(locate("test", folder)), []
    get_range = kind.get_range
    monkeypatch.setattr(kind, "get_range", lambda *args: seen.append(args[2:]) or get_range(*args))
    return seen


def test_blocks_are_kept_until_they_are_stale_or_dropped(path, cached, fetches, monkeypatch):
    def count_for_a_read():
        fetches.clear()
        with io.open(path) as file:
            assert file.read(10) == OLD[:10]
        return len(fetches)

    monkeypatch.setenv("GCS_READ_CACHE_MAX_STALENESS", "1000")
    assert [count_for_a_read(), fetches[0], count_for_a_read()] == [1, (0, BLOCK), 0]
    io.clear_cache(path + "2")
    assert count_for_a_read() == 0
    io.clear_cache(path)
    assert count_for_a_read() == 1
    io.clear_cache()
    assert count_for_a_read() == 1
    clock = _caches.caches().blocks.clock
    _caches.caches().blocks.clock = lambda: clock() + 1001
    assert [count_for_a_read(), count_for_a_read()] == [1, 0]
    io.write(path, OLD)
    assert _caches.caches().blocks.held == 0


@pytest.mark.parametrize("new", [NEW, b"short", None], ids=["same size", "shorter", "removed"])
def test_an_open_file_never_mixes_two_versions(path, client, cached, new):
    with io.open(path) as file:
        assert file.read(BLOCK) == OLD[:BLOCK]
        client.pipe_file(path, new) if new else client.rm_file(path)
        if new:
            assert io.read(path) == new
        with pytest.raises(errors.FileChangedError, match="Open it again"):
            file.read(BLOCK)


@pytest.mark.parametrize("cache_megabytes", ["0", "1"])
def test_read_starts_again_if_the_file_is_replaced_just_before_a_request(
    path, client, cached, cache_megabytes, monkeypatch
):
    monkeypatch.setenv("GCS_READ_CACHE_MAX_SIZE_MB", cache_megabytes)
    monkeypatch.setattr(_caches, "MAX_FETCH_BYTES", BLOCK)
    # Just before the last of four requests, when no earlier check and no later request can notice.
    owner, name = (fsspec.spec.AbstractBufferedFile, "read") if path.startswith("s3") else (client, "cat_file")
    request, calls = getattr(owner, name), []

    def interfering(*args, **kwargs):
        calls.append(1)
        if len(calls) == 4:
            client.pipe_file(path, NEW)
        return request(*args, **kwargs)

    monkeypatch.setattr(owner, name, interfering)
    assert (io.read(path), len(calls)) == (NEW, 4 + 4)


def test_stat_is_cached_for_a_while_but_open_is_not(path, client, monkeypatch):
    monkeypatch.setenv("GCS_STAT_CACHE_MAX_AGE", "1000")
    stats = _caches.caches().stats
    assert io.stat(path).size == len(OLD)
    client.pipe_file(path, b"1")
    assert io.stat(path).size == len(OLD)
    assert (io.read(path), io.stat(path).size) == (b"1", 1)
    client.rm_file(path)
    assert io.exists(path)
    stats.clock = lambda clock=stats.clock: clock() + 1001
    assert not io.exists(path)
    client.pipe_file(path, b"")
    assert io.exists(path)


def test_a_large_file_goes_in_parts_and_is_read_in_bounded_memory(path, client, monkeypatch):
    monkeypatch.setattr(client, "default_block_size", 5 << 20)
    monkeypatch.setattr(_caches, "MAX_FETCH_BYTES", 1 << 20)
    content = random.Random(0).randbytes((12 << 20) + 5)
    with pytest.raises(ZeroDivisionError), io.open(path, "wb") as file:
        file.write(content[: 6 << 20])
        raise ZeroDivisionError
    if path.startswith("s3"):
        assert client.list_multipart_uploads("bkt") == []
    with io.open(path, "wb") as file:
        file.write(content)
        assert io.read(path) == OLD
    target = bytearray(len(content))
    tracemalloc.start()
    try:
        with io.open(path) as file:
            assert file.readinto(target) == len(content)
        assert tracemalloc.get_traced_memory()[1] < 9 << 20
    finally:
        tracemalloc.stop()
    assert target == content


@pytest.mark.parametrize("content", [b"", b"late"])
def test_an_exclusive_write_is_conditional_at_the_server(path, client, content, monkeypatch):
    monkeypatch.setattr(type(locate("test", path)), "check_target", lambda *_, **__: None)
    if path.startswith("s3"):
        with pytest.raises(errors.PathExistsError), io.open(path, "xb") as file:
            file.write(content)
        assert io.read(path) == OLD
        return
    # The emulator ignores the condition, so all that can be seen is the request.
    call, requests = client._call, []
    monkeypatch.setattr(client, "_call", lambda *args, **kwargs: requests.append(kwargs) or call(*args, **kwargs))
    with io.open(path, "xb") as file:
        file.write(content)
    assert str(requests[0]["ifGenerationMatch"]) == "0"


def test_rmtree_goes_on_and_reports_what_is_left(folder, client, monkeypatch):
    for name in ["a/stuck", "a/free", "b//odd", "z"]:
        io.write(f"{folder}/{name}", b"1")
    io.write(f"{folder}2", b"a neighbour")
    rm_file = client.rm_file

    def refusing(key):
        if key.endswith("stuck"):
            raise PermissionError("Access Denied") if folder.startswith("s3") else OSError("Forbidden: stuck")
        rm_file(key)

    monkeypatch.setattr(client, "rm_file", refusing)
    with pytest.raises(errors.RemovalError) as caught:
        io.rmtree(folder)
    assert {path: type(why) for path, why in caught.value.remaining.items()} == {
        f"{folder}/a/stuck": errors.PathPermissionError
    }
    assert io.glob(f"{folder}/**") == [f"{folder}/a", f"{folder}/a/stuck"]
    assert io.exists(f"{folder}2")


def test_a_missing_bucket_is_not_made(folder):
    bucket = f"{folder[:2]}://missing"
    for path in (bucket, f"{bucket}/file"):
        for call in (io.read, io.listdir, io.makedirs, lambda path: io.write(path, b"1")):
            with pytest.raises(errors.PathNotFoundError):
                call(path)
    assert not io.exists(bucket)


def test_a_failing_store_is_an_error_and_a_move_to_it_loses_nothing(path, client, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("no route")

    io.write(tmp_path / "file", b"kept")
    with client.open(path) as probe:
        monkeypatch.setattr(type(probe), "_upload_chunk", fail)
    with pytest.raises(errors.StorageError, match="RuntimeError: no route"):
        io.rename(tmp_path / "file", path, overwrite=True)
    assert (io.read(tmp_path / "file"), io.read(path)) == (b"kept", OLD)
    monkeypatch.setattr(client, "info", fail)
    with pytest.raises(errors.StorageError, match="no route"):
        io.exists(path + "2")


def test_only_a_long_transfer_shows_progress(path, tmp_path, capsys, monkeypatch):
    transfers = [
        lambda: io.read(path),
        lambda: io.write(path, OLD),
        lambda: io.copy(path, tmp_path / "a", overwrite=True),
    ]
    for quiet_seconds, bars in [(1000, 0), (0, 1)]:
        monkeypatch.setattr(_progress, "QUIET_SECONDS", quiet_seconds)
        for transfer in transfers:
            transfer()
            shown = capsys.readouterr().err
            assert (shown.count("\n"), path in shown, "4.10k" in shown) == (bars, bars, bars)


def test_threads_read_whole_versions_while_one_writes(path, cached):
    def work(index):
        if index % 4 == 1:
            return io.write(path, NEW if index % 8 == 1 else OLD + b"!")
        with io.open(path) as file:
            return file.read()

    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(work, index) for index in range(12)]
    for run in runs:
        assert isinstance(run.exception(), errors.FileChangedError) or run.result() in (None, OLD, NEW, OLD + b"!")
    assert io.read(path) in (NEW, OLD + b"!")


def test_files_and_clients_survive_a_fork_and_work_at_exit(path, cached, tmp_path):
    code = f"""
        import atexit, fsspec.asyn, gc, os
        from tensorrt_lite import errors, io
        path, content = {path!r}, {OLD!r}
        reader, writers = io.open(path), [io.open(name, "wb") for name in (path + "2", "local")]
        assert reader.read(10) == content[:10]
        for writer in writers:
            writer.write(bytes(100_000))
        if not os.fork():
            assert reader.read() == content[10:]
            io.write(path + "3", b"child")
            try:
                writer.close()
            except errors.StateError:
                del writer, writers
                gc.collect()
                os._exit(0)
            os._exit(1)
        assert os.wait()[1] == 0
        assert not io.exists(path + "2") and not io.exists("local")
        for writer in writers:
            writer.close()
            assert io.stat(writer.name).size == 100_000
        assert (reader.read(), io.read(path + "3")) == (content[10:], b"child")

        @atexit.register
        def resolve_as_a_request_to_a_named_host_does():
            loop = fsspec.asyn.get_loop()
            assert fsspec.asyn.sync(loop, loop.getaddrinfo, "127.0.0.1", None)
            print("resolved at exit")
    """
    result = run_python(code, cwd=tmp_path, env={"PYTHONWARNINGS": "ignore::DeprecationWarning", "TQDM_DISABLE": "1"})
    assert (result.returncode, result.stderr, result.stdout) == (0, "", "resolved at exit\n")
