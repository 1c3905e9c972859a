"""The work of a stream, which runs only when something waits for it."""

from collections import deque

import numpy as np

BACKLOG = 256


class Queue:
    """A position in a queue is a count of entries since its creation."""

    def __init__(self, device):
        self.device = device
        self.work = deque()
        self.queued = self.ran = 0
        self.last_wait = 0
        self.last_opaque = 0  # The last entry that may touch memory which it has not named.
        self.capture = None
        self._riders = {}

    @property
    def is_blocked(self):
        """Whether the next entry waits for another thread. Such an entry has `is_blocked` and `wait`."""
        return bool(self.work) and getattr(self.work[0], "is_blocked", False)

    def run_to(self, position):
        if self.ran < position:
            with np.errstate(all="ignore"):
                while self.ran < position:
                    if self.is_blocked:
                        self.work[0].wait()
                        continue
                    try:
                        self.work.popleft()()
                    finally:
                        self.ran += 1
                        for action in self._riders.pop(self.ran, ()):
                            action()

    def push(self, work):
        self.work.append(work)
        self.queued += 1
        self.run_to(self.queued - BACKLOG)

    def wait(self, other, position):
        if other is not self and other.ran < position:
            self.push(lambda: other.run_to(position))
            self.last_wait = self.queued

    def on_reaching(self, position, action):
        """Act before anything that waits for the position can go on."""
        if self.ran >= position:
            action()
        else:
            self._riders.setdefault(position, []).append(action)
