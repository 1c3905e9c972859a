"""A context's settings, checked and with their devices resolved."""

import copy
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.arguments import choices
from tensorrt_lite._base.callsite import warn
from tensorrt_lite._core.op import op_names
from tensorrt_lite._runtime import manager
from tensorrt_lite._runtime.device import KINDS, Device, DeviceName, parse_name
from tensorrt_lite.errors import ArgumentTypeError, ConfigError, DeviceNotFoundError, PlacementWarning

POLICIES = ("explicit", "warn", "silent", "silent_for_int32")
EXECUTION_MODES = ("async", "sync")
MAX_LOGICAL_CPUS = 1024
RULE_KEYS = ("device", "op", "dtype", "min_size", "max_size")
DEFAULTS: dict[str, Any] = {
    "device": "auto",
    "placement": "silent",
    "execution": "async",
    "soft_placement": False,
    "logical_cpus": 1,
    # About where an elementwise op takes a few times as long as handing it to another thread.
    "inline_below": 1 << 20,
    "max_in_flight": 256,
    "tf32": False,
    "rules": (),
}


class Given(NamedTuple):
    """A setting's value, and where it came from, for error messages."""

    value: Any
    origin: str


@dataclass(frozen=True)
class PlacementRule:
    device: Device
    ops: frozenset[str] | None
    kinds: frozenset[dtypes.DType] | None
    min_size: int
    max_size: float

    def matches(self, op: str, dtype: dtypes.DType, size: int) -> bool:
        return (
            (self.ops is None or op in self.ops)
            and (self.kinds is None or dtype in self.kinds)
            and self.min_size <= size <= self.max_size
        )


class Settings:
    def __init__(self, given: Mapping[str, Given], cluster: dict[str, Any]) -> None:
        # The `[cluster]` table of the file that these were read from.
        self.cluster = cluster
        self.given = {key: given.get(key, Given(value, "default")) for key, value in DEFAULTS.items()}
        self.placement = _choice(*self._get("placement"), POLICIES)
        self.execution = _choice(*self._get("execution"), EXECUTION_MODES)
        self.soft_placement = _flag(*self._get("soft_placement"))
        self.tf32 = _flag(*self._get("tf32"))
        self.logical_cpus = checked_integer(*self._get("logical_cpus"), 1, MAX_LOGICAL_CPUS)
        self.inline_below = checked_integer(*self._get("inline_below"), 0)
        self.max_in_flight = checked_integer(*self._get("max_in_flight"), 1)
        # The public object around these settings, once there is one.
        self.context: Any = None
        self._reported: set[str] = set()
        self._fallback: Device | None = None
        self.device = self._fallback = self._device(*self._get("device"))
        self.rules = self._rules(*self._get("rules"))
        self.rules_as_given = tuple(copy.deepcopy(dict(rule)) for rule in self.given["rules"].value)
        # What the graph of a traced function can depend on.
        self.key = (self.device, self.placement, self.soft_placement, self.logical_cpus, self.tf32, self.rules)

    def _get(self, key: str) -> tuple[str, Any]:
        value, origin = self.given[key]
        return f"{origin}: {key}", value

    def devices(self) -> list[Device]:
        return [*map(manager.cpu, range(self.logical_cpus)), *manager.gpus().values(), *manager.named.values()]

    def resolve(self, name: str | Device, enclosing: Device | None = None) -> Device:
        """Find a device by name. A partial name keeps what it can of the `enclosing` scope's device."""
        if isinstance(name, Device):
            return name
        if isinstance(name, str) and name.strip().lower() == "auto":
            return _best_device()
        if isinstance(name, str) and name.startswith("parallel:"):
            return next((x for x in manager.devices_in_use() if str(x) == name), None) or self._fall_back(name, None)
        wanted = parse_name(name, manager.has_kind)
        kind, index, job, task = wanted
        # A name such as "cpu:0" is whole, and means this process's device in any scope.
        inherits = enclosing is not None and job is None and (index is None or task is not None)
        around = parse_name(enclosing._task if enclosing is not None and inherits else "", manager.has_kind)
        if around.job is not None:
            wanted = wanted._replace(job=around.job, task=around.task if task is None else task)
        if wanted.job not in (None, "localhost") or kind not in (None, *KINDS):
            return _named_device(wanted, enclosing) or self._fall_back(name, kind)
        if not task:
            for near in (enclosing, self._fallback):
                if near is not None and index is None and kind in (None, near.kind) and not near._task:
                    return near
            if kind is None:
                return _best_device()
            if kind == "cpu" and (index or 0) < self.logical_cpus:
                return manager.cpu(index or 0)
            if kind == "gpu" and (gpus := manager.gpus()) and (index is None or index in gpus):
                return gpus[min(gpus) if index is None else index]
        return self._fall_back(name, kind)

    def _fall_back(self, name: str, kind: str | None) -> Device:
        available = self.devices()
        problem = f"There is no device {name!r}. The devices are: {', '.join(map(str, available))}."
        if kind == "gpu" and (cause := manager.find_gpus().problem):
            problem += f" {cause}"
        if not self.soft_placement:
            remedy = " Raise logical_cpus for more CPUs." if kind == "cpu" else ""
            raise DeviceNotFoundError(f"{problem}{remedy} With soft_placement=True, ops fall back to another.")
        substitute = next((d for d in available if d.kind == kind), self._fallback or available[0])
        if name.strip().lower() not in self._reported:
            self._reported.add(name.strip().lower())
            warn(f"{problem} Using {substitute} instead.", PlacementWarning)
        return substitute

    def _device(self, where: str, name: Any) -> Device:
        try:
            return self.resolve(name)
        except DeviceNotFoundError as error:
            raise _ConfiguredDeviceError(f"{where}: {error}") from None
        except ArgumentTypeError as error:
            raise ConfigError(f"{where}: {error}") from None

    def _rules(self, where: str, rules: Any) -> tuple[PlacementRule, ...]:
        if isinstance(rules, str) or not isinstance(rules, Sequence):
            raise ConfigError(f"{where} must be a list of rules ([[rules]] in a file), got {rules!r}.")
        return tuple(self._rule(f"{where}[{position}]", rule) for position, rule in enumerate(rules))

    def _rule(self, where: str, rule: Any) -> PlacementRule:
        if not isinstance(rule, Mapping):
            raise ConfigError(f"{where} must be a table with keys among {', '.join(RULE_KEYS)}, got {rule!r}.")
        for key in rule:
            if key in DEFAULTS and key not in RULE_KEYS:
                raise ConfigError(f"{where}: {key!r} is not a key of a rule. In a file, put it above [[rules]].")
            if key not in RULE_KEYS:
                raise ConfigError(f"{where}: unknown key {key!r}. {choices(key, RULE_KEYS)}")
        if "device" not in rule:
            raise ConfigError(f"{where} needs a device, such as 'gpu:0'.")
        ops = _names(f"{where}.op", rule.get("op"), op_names() if "op" in rule else ())
        kinds = _names(f"{where}.dtype", rule.get("dtype"), dtypes.NAMES)
        low = checked_integer(f"{where}.min_size", rule.get("min_size", 0), 0)
        high = rule.get("max_size")
        return PlacementRule(
            self._device(f"{where}.device", rule["device"]),
            ops,
            None if kinds is None else frozenset(map(dtypes.as_dtype, kinds)),
            low,
            math.inf if high is None else checked_integer(f"{where}.max_size", high, low),
        )


class _ConfiguredDeviceError(ConfigError, DeviceNotFoundError):
    """A setting names a missing device, which is both kinds of error."""


def _named_device(wanted: DeviceName, enclosing: Device | None) -> Device | None:
    """The custom or remote device that fits: the enclosing scope's, or else a GPU, or else the first."""

    def fits(device: Device) -> bool:
        own = parse_name(str(device), manager.has_kind)
        pairs = zip(wanted, own._replace(job=own.job or "localhost", task=own.task or 0), strict=True)
        return all(part in (None, has) for part, has in pairs)

    fitting = filter(fits, list(manager.named.values()))
    return min(fitting, key=lambda device: (device is not enclosing, device.kind != "gpu"), default=None)


def _best_device() -> Device:
    return next(filter(manager.is_usable, manager.gpus().values()), None) or manager.cpu(0)


def _choice(where: str, value: Any, options: Sequence[str]) -> str:
    if isinstance(value, str) and value.strip().lower() in options:
        return value.strip().lower()
    raise ConfigError(f"{where} cannot be {value!r}. {choices(value, options)}")


def _names(where: str, value: Any, options: Sequence[str]) -> frozenset[str] | None:
    if value is None:
        return None
    items = value if isinstance(value, list | tuple | set | frozenset) else [value]
    # A dtype may be given as itself, or as a scalar type of NumPy's.
    spelled = [getattr(item, "name", None) or getattr(item, "__name__", item) for item in items]
    return frozenset(_choice(where, item, options) for item in spelled)


def _flag(where: str, value: Any) -> bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    return _choice(where, value, ("true", "false")) == "true"


def checked_integer(where: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__") or not low <= value <= high:
        limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ConfigError(f"{where} must be an integer, {limits}; got {value!r}.")
    return operator.index(value)
