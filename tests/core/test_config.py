"""Settings from arguments, the environment, files and profiles."""

import re

import pytest

import tensorrt_lite as rt
from tensorrt_lite._core.config import profiles
from tensorrt_lite._core.settings import DEFAULTS
from tensorrt_lite.errors import ConfigError, DeviceNotFoundError, PlacementWarning
from tests.support import ROOT, run_python

FIXTURE = ROOT / "tests" / "fixtures" / "config-v1.toml"
TEXT = FIXTURE.read_text()

AS_SAVED = {
    "clean": TEXT.encode(),
    "bom-crlf": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": TEXT.replace("\n", "\r").encode(),
    "utf-16": TEXT.encode("utf-16"),
    "latin-1": f"# réglages\n{TEXT}".encode("latin-1"),
    "upper-case-values": re.sub("= .*", lambda match: match[0].upper(), TEXT).encode(),
    "padded-values": re.sub(r'"([\w:]+)"', r"' \1 '", TEXT).encode(),
    "no-break-spaces": TEXT.replace(" ", "\xa0").encode(),
    "no-version": TEXT.replace("version = 1\n", "").rstrip().encode(),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_version_1_reads_the_same_however_it_is_saved(tmp_path, form):
    (tmp_path / "my config.toml").write_bytes(AS_SAVED[form])
    with rt.Context.from_config(tmp_path / "my config.toml") as context:
        values = [getattr(context, key) for key in DEFAULTS if key not in ("device", "rules")]
        assert (str(context.device), values) == ("cpu:1", ["warn", "sync", True, 3, 1000, 16, True])
        x = rt.ones(4, dtype=rt.float32)
        with pytest.warns(PlacementWarning):
            assert [str(result.device) for result in (x + 1, x - 1, x[:3] + 1)] == ["cpu:2", "cpu:1", "cpu:1"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('placment = "warn"', "unknown key 'placment'. Did you mean 'placement'"),
        ('placement = "quiet"', "placement cannot be 'quiet'.*explicit, warn, silent, silent_for_int32"),
        ("execution = 1", "execution cannot be 1.*async, sync"),
        ('tf32 = "yes"', "tf32 cannot be 'yes'.*true, false"),
        ("logical_cpus = 0", "logical_cpus must be an integer, from 1"),
        ("logical_cpus = true", "logical_cpus must be an integer"),
        ("max_in_flight = 1.5", "max_in_flight must be an integer"),
        ("inline_below = nan", "inline_below must be an integer"),
        ("device = 0", "device: .* name such as 'cpu:0'"),
        ('device = "cpu:1"', "device: .*The devices are: cpu:0. Raise logical_cpus"),
        ("version = 2", "version is 2.*reads version 1"),
        ("tf32 = true\ndevice = gpu\n", "not valid TOML.*The line is: device = gpu"),
        ('[rules]\ndevice = "cpu"', r"rules must be a list of rules \(\[\[rules]]"),
        ('[[rules]]\nop = "add"', r"rules\[0] needs a device"),
        ('[[rules]]\ndevice = "cpu"\nop = "matmull"', r"rules\[0].op .*Did you mean 'matmul'"),
        ('[[rules]]\ndevice = "cpu"\ndtype = "float"', r"rules\[0].dtype .*float32"),
        ('[[rules]]\ndevice = "cpu"\nminsize = 1', "Did you mean 'min_size'"),
        ('[[rules]]\ndevice = "cpu"\nmin_size = 5\nmax_size = 4', "max_size must be an integer, at least 5"),
        ('[[rules]]\ndevice = "cpu"\ntf32 = true', r"'tf32' is not a key of a rule.*above \[\[rules]]"),
    ],
)
def test_a_bad_config_names_the_file_the_key_and_the_choices(tmp_path, text, message):
    path = tmp_path / "bad.toml"
    path.write_text(text)
    with pytest.raises(ConfigError, match=f"^{re.escape(str(path))}: .*{message}"):
        rt.Context.from_config(path)


def test_bad_arguments_and_names(monkeypatch):
    with pytest.raises(ConfigError, match=r"no such config file.*Did you mean 'hybrid'"):
        rt.Context.from_config("hybird")
    with pytest.raises(ConfigError, match="Did you mean 'execution'"):
        rt.Context.from_config("cpu", executon="sync")
    monkeypatch.setenv("TENSORRT_LITE_DEVICE", "gpu")
    with pytest.raises(DeviceNotFoundError, match="TENSORRT_LITE_DEVICE"):
        rt.Context()


def test_arguments_beat_the_variable_which_beats_the_file(monkeypatch):
    monkeypatch.setenv("TENSORRT_LITE_CONFIG", str(FIXTURE))
    assert str(rt.Context().device) == "cpu:1"
    monkeypatch.setenv("TENSORRT_LITE_DEVICE", "CPU:2")
    for make in (rt.Context, lambda **arguments: rt.Context.from_config(FIXTURE, **arguments)):
        assert str(make().device) == "cpu:2"
        context = make(device="cpu:0", tf32=False, inline_below=0, rules=())
        assert (str(context.device), context.tf32, context.inline_below, context.rules) == ("cpu:0", False, 0, ())
        assert context.placement == "warn"


def test_a_context_cannot_be_changed():
    rules = [{"device": "cpu", "op": ["add"]}]
    context = rt.Context(rules=rules)
    rules[0]["op"].append("exp")
    context.rules[0]["op"].append("sin")
    assert context.rules == ({"device": "cpu", "op": ["add"]},)
    with pytest.raises(AttributeError):
        context.placement = "warn"


def test_every_profile_loads_by_name(cupy):
    devices = {name: str(rt.Context.from_config(name.upper()).device) for name in profiles()}
    assert devices == {"cpu": "cpu:0", "debug": "gpu:0", "gpu": "gpu:0", "hybrid": "cpu:0", "two-cpus": "cpu:0"}
    with rt.Context.from_config("hybrid"):
        small, large = rt.ones((8, 8)), rt.ones((256, 256))
        assert [str(x.device) for x in (small @ small, large + 1, large @ large)] == ["cpu:0", "cpu:0", "gpu:0"]


def test_profiles_on_a_machine_with_no_gpu():
    with pytest.raises(DeviceNotFoundError, match=r"gpu\.toml.*No NVIDIA driver"):
        rt.Context.from_config("gpu")
    with pytest.warns(PlacementWarning) as caught, rt.Context.from_config("hybrid"):
        assert str(rt.ones(1 << 20).device) == "cpu:0"
    assert len(caught) == 1


def test_the_default_context_is_read_at_first_use_and_a_bad_one_can_be_bypassed():
    code = """
        import os, tensorrt_lite as rt
        try:
            rt.ones(1)
        except rt.errors.ConfigError as error:
            print("missing.toml" in str(error))
        with rt.Context.from_config("cpu"):
            print((rt.ones(1) + 1).item())
        os.environ["TENSORRT_LITE_CONFIG"] = "debug"
        print(rt.current_context().execution)
    """
    result = run_python(code, env={"TENSORRT_LITE_CONFIG": "missing.toml"})
    assert (result.stdout.split(), result.stderr) == (["True", "2.0", "sync"], "")
