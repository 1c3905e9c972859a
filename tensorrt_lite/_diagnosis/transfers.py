"""`transfer_guard`. It goes by what a call would do on a GPU, so that code can be cleared on a CPU."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import final

from tensorrt_lite._base.arguments import choices
from tensorrt_lite._base.callsite import CallSite, call_site
from tensorrt_lite._base.shapes import count_bytes, describe
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._compiler.body import CALL
from tensorrt_lite._core.dispatch import COPY
from tensorrt_lite._core.interpreter import Observer, Run
from tensorrt_lite._core.op import Mover, Op, Params
from tensorrt_lite._core.scope import Scope, ScopeBlock, open_scope, peek_scope
from tensorrt_lite._core.value import Abstract, Value
from tensorrt_lite._diagnosis.numerics import warn_if_tracing
from tensorrt_lite._extension.user_op import UserOp
from tensorrt_lite._ir.graph import bodies_in
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import ArgumentError, StateError, TransferError

LEVELS = ("log", "raise", "allow")
# These leave the numbers on their device, in the order of its stream.
_STAYS_THERE = (".cupy()", "cupy.asarray()", "DLPack")

_logger = logging.getLogger("tensorrt_lite.transfers")


def _parts(device: Device) -> Sequence[Device]:
    return getattr(device, "components", (device,))


def _waits(op: Op, params: Params, device: Device, site: CallSite | None) -> Iterator[tuple[str, CallSite | None]]:
    """Where the host waits while `op` runs, and its graphs if it has any."""
    if op.fails_at_call:
        yield f"{op.name} waits for {device}, to learn whether it has failed", site
    elif op.waits_to:
        yield f"{op.name} waits for {device}, to {op.waits_to}", site
    elif isinstance(op, UserOp) and any(part.kind not in op.by_kind for part in _parts(device)):
        yield f"{op.name} has no kernel for {device}, so its data goes through the host", site
    for body in bodies_in(params):
        for node in body.graph.nodes:
            yield from _waits(node.op, node.params, node.device, node.site)


def _copies(op: Op, inputs: Sequence[Value], params: Params, device: Device) -> Iterator[tuple[str, CallSite | None]]:
    for position, value in enumerate(inputs):
        # A single number of the host's travels with the launch.
        if value.device is device or (value.device is None and value.data.size <= 1):
            continue
        if isinstance(op, Mover) and op.stays(position, value.device, device):
            continue
        site: CallSite | None = None
        reader = op
        if op is CALL and value.device is not None:
            graph = params["body"].graph
            readers = ((node.site, node.op) for node in graph.nodes if graph.inputs[position] in node.inputs)
            site, reader = next(readers, (None, op))
        purpose = "" if reader in (COPY, CALL) else f" for {reader.name}"
        route = f"from {value.device or 'the host'} to {device}{purpose}"
        yield f"{describe(value)} ({count_bytes(value):,} bytes) is copied {route}", site


@final
class _Guard(Observer):
    def __init__(self, level: str) -> None:
        self._level = level
        self._counts: Counter[CallSite] = Counter()

    def note_read(self, value: Value, how: str) -> None:
        if value.device is not None and not isinstance(value.data, Abstract) and how not in _STAYS_THERE:
            self.report(f"{how} waits for {value.device}, to bring {describe(value)} to the host")

    def apply(
        self, run: Run, op: Op, inputs: Sequence[Value], params: Params, device: Device, scope: Scope
    ) -> list[Value]:
        for what, site in (*_copies(op, inputs, params, device), *_waits(op, params, device, None)):
            self.report(what, site)
        return run(op, inputs, params, device, scope)

    def report(self, what: str, site: CallSite | None = None) -> None:
        site = site or call_site()
        message = f"transfer_guard: {what}.\n{site.sentence()}"
        if self._level == "raise":
            error = TransferError(f"{message}\nMove it out of the block, or into a transfer_guard('allow') block.")
            error._names_its_line = True
            raise error
        line = CallSite(site.file, site.line, text=site.text)
        self._counts[line] += 1
        if self._counts[line] == 1:
            _logger.warning("%s", message)

    def log_repeats(self) -> None:
        lines = [f"\n{count:>8,}  {line}" for line, count in self._counts.most_common() if count > 1]
        if lines:
            _logger.warning("transfer_guard: these lines waited or copied more than once:%s", "".join(lines))


@final
class TransferGuard(ScopeBlock):
    @entry_point
    def __init__(self, level: str) -> None:
        if not isinstance(level, str) or level not in LEVELS:
            raise ArgumentError(f"transfer_guard: there is no level {level!r}. {choices(str(level), LEVELS)}")
        self._level = level
        self._guard: _Guard | None = None

    def __repr__(self) -> str:
        return f"transfer_guard({self._level!r})"

    @entry_point
    def __enter__(self) -> None:
        if self._guard is not None:
            raise StateError(f"This {self!r} is already open. Call transfer_guard again for each block.")
        warn_if_tracing("transfer_guard")
        self._guard, others = _Guard(self._level), peek_scope().without(_Guard)
        open_scope(self, own_observers=others if self._level == "allow" else (self._guard, *others))

    def _closed(self) -> None:
        guard, self._guard = self._guard, None
        if guard is not None:
            guard.log_repeats()


def transfer_guard(level: str) -> TransferGuard:
    """A `with` block that finds the lines at which the host waits for a device, or data moves to or from one.

    "log" reports each line once to the logger `tensorrt_lite.transfers`, "raise" raises `TransferError`, and
    "allow" lifts an enclosing guard. A CPU counts as a device. `synchronize` and single numbers are exempt.
    """
    return TransferGuard(level)
