"""What the blocks that hold for a thread or task have in common."""

from tensorrt_lite._base.callsite import warn
from tensorrt_lite._core.scope import peek_scope
from tensorrt_lite.errors import TracingWarning


def warn_if_tracing(name: str) -> None:
    if peek_scope().interpreter.is_tracing:
        warn(
            f"{name} is entered while a function is traced, so it does not cover the ops of that function. "
            "Put the block around the call.",
            TracingWarning,
        )
