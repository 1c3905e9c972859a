"""Where the runtime notes what it is doing, while a profile is being taken."""

import contextlib
from typing import Any

from tensorrt_lite._base.callsite import CallSite

# The `Capture` of the running profile.
current: Any = None
_NOTHING = contextlib.nullcontext()


def span(
    category: str, name: str, site: CallSite | None = None, **details: Any
) -> contextlib.AbstractContextManager[None]:
    """A `with` block that shows in the running profile, if there is one."""
    running = current
    return _NOTHING if running is None else running.span(category, name, site, details)
