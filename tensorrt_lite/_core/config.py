"""Where settings come from: arguments, the environment, a TOML file or a shipped profile."""

import io
import math
import numbers
import os
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from tensorrt_lite._base.arguments import choices
from tensorrt_lite._base.callsite import PACKAGE_FOLDER
from tensorrt_lite._core.settings import DEFAULTS, Given, Settings, checked_integer
from tensorrt_lite.errors import ConfigError

CONFIG_VARIABLE = "TENSORRT_LITE_CONFIG"
DEVICE_VARIABLE = "TENSORRT_LITE_DEVICE"
FORMAT_VERSION = 1
MAX_FILE_BYTES = 1 << 20
MAX_TASKS = 4096
# The least that each number of a cluster may be.
_CLUSTER_NUMBERS = {
    "gpus_per_task": 0,
    "cpus_per_task": 0.01,
    "keep_alive_secs": 0,
    "heartbeat_timeout_secs": 1,
    "start_timeout_secs": 1,
}
CLUSTER_KEYS = ("address", "jobs", "name", *_CLUSTER_NUMBERS)

# TOML takes only `true` and `false`, but Python's spelling is what people type.
_FLAG_IN_ANY_CASE = re.compile(r"(=[ \t]*)(true|false)\b", re.IGNORECASE)


def load_settings(arguments: Mapping[str, Any], path: str | os.PathLike[str] | None = None) -> Settings:
    """Arguments beat the device variable, which beats the file."""
    if path is None:
        path = os.environ.get(CONFIG_VARIABLE, "").strip() or None
    given = {} if path is None else _read(_locate(os.fspath(path)))
    cluster = _read_cluster(*given.pop("cluster")) if "cluster" in given else {}
    if device := os.environ.get(DEVICE_VARIABLE, "").strip():
        given["device"] = Given(device, DEVICE_VARIABLE)
    for key, value in arguments.items():
        if key not in DEFAULTS:
            raise ConfigError(f"Context: unknown setting {key!r}. {choices(key, DEFAULTS)}")
        if value is not None:
            given[key] = Given(value, "Context")
    return Settings(given, cluster)


def cluster_options(prefix: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a cluster's options that are not None, checked and in one spelling. An error starts with `prefix`."""
    return {key: _cluster_option(prefix + key, key, value) for key, value in given.items() if value is not None}


def _cluster_option(where: str, key: str, value: Any) -> Any:
    if key == "jobs":
        return _jobs(where, value)
    if key == "name":
        return _word(where, value, r"[a-z0-9_.-]{1,64}", "up to 64 letters, digits, dots, dashes and underscores")
    if key == "address":
        pattern = r"auto|([a-z0-9_.-]+|\[[0-9a-f:]+\]):[0-9]{1,5}"
        return _word(where, value, pattern, "the 'host:port' of a Ray head, or 'auto'")
    least = _CLUSTER_NUMBERS[key]
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not least <= float(value) < math.inf:
        raise ConfigError(f"{where} must be a finite number, at least {least}; got {value!r}.")
    if key.endswith("per_task") and float(value) > 1 and value % 1:
        raise ConfigError(f"{where} must be a whole number, or a fraction below 1; got {value!r}.")
    return float(value)


def _word(where: str, value: Any, pattern: str, expected: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(pattern, value.strip().lower()):
        raise ConfigError(f"{where} must be {expected}; got {value!r}.")
    return value.strip().lower()


def _jobs(where: str, value: Any) -> dict[str, int]:
    if not isinstance(value, Mapping):
        return {"worker": checked_integer(f"{where}, if not a table of counts by job,", value, 1, MAX_TASKS)}
    expected = "a word of letters, digits and underscores, other than 'localhost'"
    jobs = {
        _word(f"{where}: a job's name", job, r"(?!localhost$)[a-z_][a-z0-9_]{0,63}", expected): checked_integer(
            f"{where}.{job}", count, 0, MAX_TASKS
        )
        for job, count in value.items()
    }
    if len(jobs) < len(value) or not 1 <= sum(jobs.values()) <= MAX_TASKS:
        raise ConfigError(f"{where} must name each job once, and have 1 to {MAX_TASKS} tasks in all; got {value!r}.")
    return {job: count for job, count in jobs.items() if count}


def _read_cluster(table: Any, path: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ConfigError(f"{path}: cluster must be a table ([cluster] in a file), got {table!r}.")
    for key in table:
        if key in (*DEFAULTS, "version"):
            raise ConfigError(f"{path}: {key!r} is not a key of a cluster. Put it above [cluster].")
        if key not in CLUSTER_KEYS:
            raise ConfigError(f"{path}: cluster: unknown key {key!r}. {choices(key, CLUSTER_KEYS)}")
    return cluster_options(f"{path}: cluster.", table)


def profiles() -> dict[str, str]:
    """The files of the shipped profiles, by name."""
    in_wheel = os.path.join(PACKAGE_FOLDER, "_profiles")
    in_checkout = os.path.normpath(os.path.join(PACKAGE_FOLDER, os.pardir, "devices"))
    folder = in_wheel if os.path.isdir(in_wheel) else in_checkout
    files = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
    return {file.removesuffix(".toml"): os.path.join(folder, file) for file in files if file.endswith(".toml")}


def _locate(name: str) -> str:
    path = os.path.expanduser(name)
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    shipped = profiles()
    if name.lower() in shipped:
        return shipped[name.lower()]
    raise ConfigError(f"{name}: there is no such config file, nor such a profile. {choices(name, shipped)}")


def _read_text(path: str) -> str:
    import json

    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the config file: {error.strerror}.") from None
    if len(raw) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: a config file may hold at most {MAX_FILE_BYTES} bytes.")
    # Every valid key and value is ASCII, so a byte of a legacy encoding can only sit in a comment.
    return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw), errors="replace").read()


def _read(path: str) -> dict[str, Given]:
    import tomllib

    # Text that is pasted from a web page has no-break spaces, whose normal form is a space.
    text = _FLAG_IN_ANY_CASE.sub(lambda match: match[0].lower(), unicodedata.normalize("NFKC", _read_text(path)))
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        number = re.search(r"at line (\d+)", str(error))
        line = f" The line is: {text.split(chr(10))[int(number[1]) - 1][:200]}" if number else ""
        raise ConfigError(f'{path}: not valid TOML, such as device = "gpu:0": {error}.{line}') from None
    version = table.pop("version", FORMAT_VERSION)
    if type(version) is not int or version != FORMAT_VERSION:
        raise ConfigError(f"{path}: version is {version!r}, and this release reads version {FORMAT_VERSION}.")
    for key in table:
        if key in CLUSTER_KEYS:
            raise ConfigError(f"{path}: {key!r} is a key of a cluster. Put it below a line that says [cluster].")
        if key not in (known := [*DEFAULTS, "version", "cluster"]):
            raise ConfigError(f"{path}: unknown key {key!r}. {choices(key, known)}")
    return {key: Given(value, path) for key, value in table.items()}
