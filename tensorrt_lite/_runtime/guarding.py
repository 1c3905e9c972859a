"""The `transfer_guard` of the current thread or task.

It is no part of the scope, since reading a value lies below that, and since the shortcuts move no data.
"""

from contextvars import ContextVar
from typing import Any

GUARD: ContextVar[Any] = ContextVar("tensorrt_lite.transfer_guard", default=None)
current_guard = GUARD.get
