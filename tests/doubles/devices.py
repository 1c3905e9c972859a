"""A custom device, and workers that live in this process and are reached through pickles."""

import pickle
import threading
from collections import Counter
from concurrent.futures import Future

import numpy as np

import tensorrt_lite as rt
from tensorrt_lite._devices.remote import Connection
from tensorrt_lite._devices.serving import Server
from tensorrt_lite.errors import DeviceLostError


class Box:
    """A handle that nothing but its device can take for an array."""

    def __init__(self, array):
        self.hidden = array


class Boxing(rt.CustomDevice):
    def __init__(self):
        self.seen = []

    def copy_in(self, array):
        return Box(array)

    def copy_out(self, handle):
        return handle.hidden

    def execute(self, op, inputs):
        self.seen.append(op.name)
        return super().execute(op, inputs)


def carried(thing):
    """As a transport delivers it: a copy, whose arrays are read-only."""
    buffers = []
    data = pickle.dumps(thing, 5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=[bytes(buffer.raw()) for buffer in buffers])


def bytes_in(thing):
    if isinstance(thing, np.ndarray):
        return thing.nbytes
    parts = thing.values() if isinstance(thing, dict) else thing if isinstance(thing, list | tuple) else ()
    return sum(map(bytes_in, parts))


class Worker:
    """An endpoint. `traffic` counts the instructions, the batches and the arrays' bytes to and from its client."""

    def __init__(self, task, address, reach):
        self.address, self.server = address, Server(task, reach)
        self.traffic = Counter()
        self.is_frozen = False

    def call(self, method, *args):
        future, args = Future(), carried(args)
        if method == "run":
            self.traffic.update(["batches", *(x[0] for x in args[2] if type(x) is tuple)])
            self.traffic["bytes"] += bytes_in(args)

        def serve():
            try:
                result = carried(getattr(self.server, method)(*args))
            except Exception as error:
                future.set_exception(error)
            else:
                self.traffic["bytes"] += bytes_in(result)
                future.set_result(result)

        if not self.is_frozen:
            threading.Thread(target=serve, daemon=True).start() if method == "run" else serve()
        return future


class Tasks:
    def __init__(self, count):
        self._everyone, self.workers, self.links = {}, {}, {}
        for index in range(count):
            self.start(index)

    def start(self, index, keep_alive_secs=600):
        task, address = f"/job:worker/task:{index}", str(len(self._everyone))
        self.workers[index] = self._everyone[address] = Worker(task, address, self._everyone.__getitem__)
        self.links[index] = Connection(task, self.workers[index], keep_alive_secs)

    def lose(self, index):
        self.workers[index].is_frozen = True
        self.links[index].fail(DeviceLostError(f"{self.links[index].task} has died."))

    def held(self, index):
        self.links[index].devices[0]._backend.channel.ask("mark", ()).wait()
        return sum(self.workers[index].server.contexts().values())

    def close(self):
        for worker in self._everyone.values():
            worker.is_frozen = False
        for link in self.links.values():
            link.close()
