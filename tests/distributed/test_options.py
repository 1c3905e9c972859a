"""A cluster's options and shares, and all else that needs no running Ray."""

import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import tensorrt_lite as rt
from tensorrt_lite import distributed, errors
from tensorrt_lite.distributed import _shares
from tests.support import ROOT, run_python

pytestmark = pytest.mark.not_core

FIXTURE = ROOT / "tests" / "fixtures" / "config-cluster-v1.toml"


def test_every_key_of_the_table_is_read():
    assert rt.Context.from_config(FIXTURE)._settings.cluster == {
        "address": "127.0.0.1:6379",
        "name": "run-7",
        "jobs": {"worker": 4, "ps": 1},
        "gpus_per_task": 0.5,
        "cpus_per_task": 2,
        "keep_alive_secs": 300,
        "heartbeat_timeout_secs": 20,
        "start_timeout_secs": 90,
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[cluster]\nkeepalive_secs = 5", "Did you mean 'keep_alive_secs'"),
        ("[clusters]\njobs = 2", "Did you mean 'cluster'"),
        ("[cluster]\ntf32 = true", r"above \[cluster]"),
        ("jobs = 2", r"below a line that says \[cluster]"),
        ("cluster = 2", "must be a table"),
        ("[cluster]\njobs = 0", "cluster.jobs.*from 1 to 4096"),
        ("[cluster]\njobs = {worker = 0}", "1 to 4096 tasks in all"),
        ("[cluster]\njobs = {worker = 1, Worker = 1}", "each job once"),
        ("[cluster]\njobs = {localhost = 1}", "other than 'localhost'"),
        ('[cluster]\njobs = {"a/b" = 1}', "a job's name must be"),
        ('[cluster]\naddress = "ray://head:10001"', "'host:port'"),
        ('[cluster]\nname = "a b"', "cluster.name must be"),
        ("[cluster]\ngpus_per_task = 1.5", "whole number, or a fraction below 1"),
        ("[cluster]\nheartbeat_timeout_secs = nan", "at least 1"),
        ('[cluster]\nkeep_alive_secs = "10m"', "must be a finite number"),
    ],
)
def test_a_bad_table_names_the_file_and_the_way_out(tmp_path, text, message):
    (path := tmp_path / "bad.toml").write_text(text)
    with pytest.raises(errors.ConfigError, match=f"^{re.escape(str(path))}: .*{message}"):
        rt.Context.from_config(path)


def test_importing_needs_no_ray_and_connecting_names_the_extra():
    result = run_python("""
        import sys
        from tensorrt_lite import distributed, errors
        assert "ray" not in sys.modules
        sys.modules["ray"] = None
        for call in (distributed.connect, distributed.connect, distributed.coordinator, distributed.Cluster):
            try:
                call()
            except errors.Error as error:
                print(type(error).__name__, "[distributed]" in str(error))
    """)
    expected = ["LibraryError True", "LibraryError True", "StateError False", "ArgumentTypeError False"]
    assert result.stdout.splitlines() == expected, result.stderr


def test_an_argument_beats_the_file_and_an_address_with_no_ray_fails_at_once(tmp_path):
    with socket.socket() as unheard, HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as web:
        unheard.bind(("127.0.0.1", 0))
        threading.Thread(target=web.handle_request, daemon=True).start()
        in_file, given = (f"127.0.0.1:{end.getsockname()[1]}" for end in (unheard, web.socket))
        (path := tmp_path / "cluster.toml").write_text(f'[cluster]\naddress = "{in_file}"')
        script = f"""
            import tensorrt_lite as rt
            for address in (None, {given!r}):
                try:
                    rt.distributed.connect(address)
                except rt.errors.ConfigError as error:
                    print(error)
        """
        result = run_python(script, env={"TENSORRT_LITE_CONFIG": str(path)})
    assert re.findall(r"cannot join a Ray at (\S+):", result.stdout) == [in_file, given], result.stderr
    assert f"{given}: something else listens there" in result.stdout


def test_a_bad_argument_is_refused_before_anything_starts():
    with pytest.raises(errors.ConfigError, match=r"connect: jobs.*got 'two'"):
        distributed.connect(jobs="two")


@pytest.mark.parametrize(
    ("gpus", "tasks", "share"), [([8], 2, 4), ([8, 8], 3, 4), ([0, 4, 2], 3, 2), ([1], 2, 0), ([0], 1, 0)]
)
def test_an_equal_share_is_the_largest_that_fits_on_the_nodes(gpus, tasks, share):
    nodes = [{"CPU": 4, "GPU": count} for count in gpus]
    assert _shares.equal_share(nodes, "GPU", tasks) == share
    _shares.check_room(nodes, tasks, None, share)
    with pytest.raises(errors.ConfigError, match="do not fit"):
        _shares.check_room(nodes, tasks, None, share + 1)


def test_threads_follow_the_share_of_cores_and_only_a_task_with_gpus_sees_any():
    def variables(*request):
        return _shares.actor_options([{"CPU": 16, "GPU": 2}], *request)["runtime_env"]["env_vars"]

    assert [variables(*r)["OMP_NUM_THREADS"] for r in [(3, None, 0), (40, None, 0), (2, 3.0, 1)]] == ["5", "1", "3"]
    assert [variables(2, None, gpus).get("CUDA_VISIBLE_DEVICES") for gpus in (0, 1)] == ["", None]
