"""Where settings come from: arguments, the environment, a TOML file or a shipped profile."""

import codecs
import os
import re
from collections.abc import Mapping
from typing import Any

from tensorrt_lite._base.callsite import PACKAGE_FOLDER
from tensorrt_lite._base.suggest import choices
from tensorrt_lite._core.settings import DEFAULTS, Given, Settings
from tensorrt_lite.errors import ConfigError

CONFIG_VARIABLE = "TENSORRT_LITE_CONFIG"
DEVICE_VARIABLE = "TENSORRT_LITE_DEVICE"
FORMAT_VERSION = 1
MAX_FILE_BYTES = 1 << 20

# TOML takes only `true` and `false`, but Python's spelling is what people type.
_FLAG_IN_ANY_CASE = re.compile(r"(=[ \t]*)(true|false)\b", re.IGNORECASE)


def load_settings(arguments: Mapping[str, Any], path: str | os.PathLike[str] | None = None) -> Settings:
    """Arguments beat the device variable, which beats the file."""
    if path is None:
        path = os.environ.get(CONFIG_VARIABLE, "").strip() or None
    given = {} if path is None else _read(_locate(os.fspath(path)))
    if device := os.environ.get(DEVICE_VARIABLE, "").strip():
        given["device"] = Given(device, DEVICE_VARIABLE)
    for key, value in arguments.items():
        if key not in DEFAULTS:
            raise ConfigError(f"Context: unknown setting {key!r}. {choices(key, DEFAULTS)}")
        if value is not None:
            given[key] = Given(value, "Context")
    return Settings(given)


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
    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the config file: {error.strerror}.") from None
    if len(raw) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: a config file may hold at most {MAX_FILE_BYTES} bytes.")
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    # Every valid key and value is ASCII, so a byte of a legacy encoding can only sit in a comment.
    text = raw.decode(encoding, errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    # Text that is pasted from a web page has these, and no editor shows them.
    return text.replace("\N{NO-BREAK SPACE}", " ")


def _read(path: str) -> dict[str, Given]:
    import tomllib

    text = _FLAG_IN_ANY_CASE.sub(lambda match: match[0].lower(), _read_text(path))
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
        if key not in DEFAULTS:
            raise ConfigError(f"{path}: unknown key {key!r}. {choices(key, [*DEFAULTS, 'version'])}")
    return {key: Given(value, path) for key, value in table.items()}
