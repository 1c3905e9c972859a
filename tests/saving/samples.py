"""Functions that between them use every part of the format. Each maker gives a function and its arguments."""

import json

import numpy as np
import safetensors
import safetensors.numpy

import tensorrt_lite as rt
from tensorrt_lite._saving import container


def drawn(*shape, dtype="float64"):
    return rt.asarray(np.random.default_rng(shape).uniform(0.5, 1.5, shape)).astype(dtype)


def _stretch(x, gain, *, times):
    return np.repeat(x * gain, times)


stretch = rt.define_op(
    "saved_stretch",
    cpu=_stretch,
    like=lambda x, gain, times: ((x.shape[0] * times,), x.dtype),
    adjoint=lambda g, gain, times: g.reshape(-1, times).sum(axis=1) * gain,
)


@rt.custom_gradient
def steep(x):
    y = rt.tanh(x)
    return y, lambda g: 3 * g * y


def training():
    params = {"w": rt.Variable(drawn(4, 3)), "b": rt.Variable(drawn(3))}
    optimizer, rng = rt.optim.Adam(params, lr=0.1), rt.random.default_rng(5)

    def step(x, labels, rate):
        def loss(params):
            noisy = x + rate * rng.normal(size=x.shape)
            return rt.nn.cross_entropy(rt.nn.relu(noisy @ params["w"]) + params["b"], labels)

        value, gradients = rt.value_and_grad(loss)(params)
        optimizer.update(gradients)
        return value

    return step, (drawn(5, 4), rt.asarray([0, 2, 1, 1, 0]), 0.25)


def windows():
    table = drawn(3, 4)

    def f(x, at):
        y = rt.concat([x[::-1, 1:3].T, rt.roll(table, 1, axis=1)[1:, :3]], axis=1).reshape(3, 4)
        y[1, ::2] = x[0, :2]
        y[at] += rt.linalg.diagonal(x, offset=1)[:2, None]
        return y.max(axis=0), rt.sum(y * table, axis=1, keepdims=True), rt.broadcast_to(y[at, 1], (3, 2)) + 1

    return f, (drawn(3, 4), rt.asarray([2, -3]))


def windows_gradient():
    f, (x, at) = windows()
    return rt.grad(lambda x, at: sum((y * y).sum() for y in f(x, at))), (x, at)


def loops():
    def f(x, xs):
        last, ys = rt.scan(lambda s, row: (rt.sin(s * x) + row, s.sum()), x, xs, checkpoint=True)
        _, grown = rt.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * x), (rt.asarray(0), last))
        return rt.cond(ys.sum() > 0, lambda: grown.sum() + ys[1], lambda: -grown.prod())

    return f, (drawn(3), drawn(5, 3))


def loops_gradient():
    f, arguments = loops()
    return rt.grad(f, (0, 1)), arguments


def random_loop():
    rng, count = rt.random.default_rng(2), rt.Variable(0, trainable=False)

    def step(s):
        count.assign_add(1)
        return s + rt.cond(s[0] > 2, lambda: rng.random(2), lambda: rt.ones(2))

    return lambda x: rt.while_loop(lambda s: s.sum() < 7, step, x), (drawn(2),)


def custom_gradients():
    def f(x):
        again = rt.recompute_grad(lambda x: rt.exp(x) * x)
        return rt.vmap(steep)(x) * rt.stop_gradient(x) + steep(again(x))

    return f, (drawn(2, 3),)


def users_op():
    gain = drawn(3)

    def f(x):
        return stretch(x, gain, times=2), rt.grad(lambda x: rt.sin(stretch(x, gain, times=3)).sum())(x)

    return f, (drawn(3),)


def spectra():
    def f(x, z):
        back = rt.fft.irfft(rt.fft.rfft(x) * z, n=6)
        return abs(rt.fft.fft(back, norm="ortho")), rt.sort(x).cumsum(axis=1), rt.special.digamma(x), x.argmax(axis=1)

    return f, (drawn(2, 6), drawn(4) * (1 + 2j))


def factorisations():
    def f(a, b):
        m = a @ a.T + rt.eye(3)
        parts = rt.linalg.solve(m, b), rt.linalg.cholesky(m), rt.linalg.eigh(m)[0], rt.linalg.pinv(b), rt.linalg.det(a)
        return sum((part * part).sum() for part in parts)

    return rt.value_and_grad(f), (drawn(3, 3), drawn(3, 2))


def halves():
    weight = rt.Variable(drawn(2, 2, dtype="bfloat16"))
    phase = rt.Variable(drawn(2) * 1j)

    def f(x):
        phase.assign(phase * 1j)
        return x @ weight, (x.astype("float16") * 2 > 2) & np.array([True, False]), phase + 0

    return f, (drawn(2, 2, dtype="bfloat16"),)


def conventions():
    total, scale = rt.zeros(()), rt.Variable(2.0)

    def f(field, options, scale, at):
        nonlocal total
        rate = (1 - options["rate"]) ** 2 if options["rate"] < 1 else 0.0
        field += rate * scale * options["terms"][0]
        total += 1
        fixed = (None, "text", 1j, np.arange(2), np.int8(3), rt.float32)
        return {"views": [field[1:].T, field[at]], 3: rate, "total": total * 1, "fixed": fixed, "given": options}

    options = {"rate": 0.25, "terms": [drawn(2), 4, "mode", None, np.float32]}
    return f, (drawn(3, 2), options, scale, rt.asarray([0, 1, 0]).argmax())


SAMPLES = [
    *(training, windows, windows_gradient, loops, loops_gradient, random_loop),
    *(custom_gradients, users_op, spectra, factorisations, halves, conventions),
]


def save(path, f, *args, **kwargs):
    rt.save_function(path, rt.function(f).lower(*args, **kwargs))
    return path


def opened(path):
    """The document of a file, and its arrays as they are stored."""
    with safetensors.safe_open(path, "numpy") as file:
        arrays = [file.get_tensor(str(number)) for number in range(len(file.keys()))]
        return json.loads(file.metadata()["function"]), arrays


def sealed(document, arrays, **metadata):
    """The bytes of a file whose checksum is right, whatever it holds."""
    text = document if isinstance(document, str) else json.dumps(document)
    own = {"format": container.FORMAT, "version": "1", "function": text, "sha256": container.checksum(text, arrays)}
    return safetensors.numpy.save({str(number): array for number, array in enumerate(arrays)}, own | metadata)
