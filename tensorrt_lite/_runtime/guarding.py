"""The `transfer_guard` of the current thread or task.

It is no part of the scope, since reading a value lies below that, and since the shortcuts move no data.
"""

from contextvars import ContextVar
from typing import Any

from tensorrt_lite._base.blocks import block_variable

GUARD: ContextVar[Any] = block_variable("transfer_guard", None)
current_guard = GUARD.get
