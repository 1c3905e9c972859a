"""Damages our own files, loads them, and runs what loads. `python -m tests.saving.fuzzer FIRST_SEED COUNT [SHARE]`.

SHARE of the programs are compiled. All are lowered with their accesses checked against their buffers, and each
kernel's result is checked against what was inferred, since generated code reads it on that trust.
"""

import collections
import copy
import faulthandler
import itertools
import json
import random
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import tensorrt_lite as rt
from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.shapes import Spec
from tensorrt_lite._compiler import executable, replay
from tensorrt_lite._compiler.cpu.program import TARGET
from tensorrt_lite._compiler.loops import lowering
from tensorrt_lite._control import primitive
from tensorrt_lite._core.op import REGISTRY, op_names
from tensorrt_lite._core.schema import require_alike
from tensorrt_lite._ir.graph import bodies_in
from tensorrt_lite._saving import fields
from tensorrt_lite._saving.literals import read_literal
from tensorrt_lite._tracing.call.arguments import TensorInput
from tests.saving.samples import SAMPLES, opened, save, sealed
from tests.support.examples import CASES, outputs, sample

SECONDS_FOR_A_CASE = 120
# A valid program may loop for ever, or need more memory than there is.
MAX_STEPS, MAX_SIZE = 30, 20_000
NUMBERS = [0, 1, 2, 3, 4, 7, -1, -2, -5, 33, 2**31, 2**36, 2**62 - 1, 2**63, -(2**63), 10**30]
STRANGERS = [
    None,
    True,
    "",
    "x",
    "\ud800\x1b",
    1.5,
    [],
    {},
    [[]],
    ["tuple", []],
    ["body", 0],
    ["float", "7ff8" + "0" * 12],
]


def places(thing, name=""):
    """Each part of a document as its holder, its key and the name of the field that it lies in."""
    for key, part in thing.items() if type(thing) is dict else enumerate(thing) if type(thing) is list else ():
        own = key if type(key) is str else name
        yield thing, key, own
        yield from places(part, own)


def mutate(document, chance, within):
    everywhere = list(places(document))
    by_name = collections.defaultdict(list)
    for place in places(within):
        by_name[place[2]].append(place)
    if not by_name:
        return
    holder, key, name = chance.choice(chance.choice(list(by_name.values())))
    old, way = holder[key], chance.random()
    if way < 0.06:
        holder[key] = copy.deepcopy(chance.choice(STRANGERS))
    elif way < 0.12:
        del holder[key]
    elif way < 0.25:
        alike = [h[k] for h, k, other in everywhere if other == name and type(h[k]) is type(old)]
        holder[key] = copy.deepcopy(chance.choice(alike or [old]))
    elif type(old) is bool:
        holder[key] = not old
    elif type(old) is int:
        holder[key] = chance.choice([old + 1, old - 1, old + 1, -old, 0, 1, chance.choice(NUMBERS)])
    elif type(old) is str:
        words = dtypes.NAMES if old in dtypes.NAMES else sorted(REGISTRY) if name == "op" else [old[1:], old * 2]
        holder[key] = chance.choice(words)
    elif type(old) is list and old and way < 0.5:
        chance.shuffle(old)
    elif type(old) is list and old and way < 0.75:
        old.pop(chance.randrange(len(old)))
    elif type(old) is list:
        old.insert(chance.randint(0, len(old)), copy.deepcopy(chance.choice(old or [1])))


def retype(document, chance):
    """Change a dtype or a length in many inputs at once, which one mutation after another would seldom hit."""
    inputs = document["graphs"][-1]["inputs"]
    dtype, old, new = chance.choice(dtypes.NAMES), chance.randint(1, 4), chance.randint(0, 5)
    if chance.random() < 0.6:
        inputs[:] = [[dtype if name == "float64" else name, shape] for name, shape in inputs]
    else:
        inputs[:] = [[name, [new if length == old else length for length in shape]] for name, shape in inputs]


def make_consistent(document):
    """Give nodes the outputs that `infer` gives, and arguments the inputs' specs, so that only rules can object."""
    for graph in document["graphs"]:
        specs = [*graph["inputs"], *[document["arrays"][number] for number in graph["constants"]]]
        for node in graph["nodes"]:
            op = REGISTRY.get(node["op"])
            if op is not None and op.examples:
                inputs = [Spec(tuple(specs[x][1]), dtypes.as_dtype(specs[x][0])) for x in node["inputs"]]
                inferred = op.infer(*inputs, **{name: read_literal(x) for name, x in node["params"].items()})
                node["outputs"] = list(map(fields.write_spec, inferred if op.many_outputs else [inferred]))
            specs += node["outputs"]
    arguments = [h for h, k, _ in places(document["arguments"]) if k == 0 and h[0] == "tensor"]
    for (kind, place), spec in zip(document["inputs"], document["graphs"][-1]["inputs"], strict=True):
        if kind == "tensor" and place < len(arguments):
            arguments[place][1] = spec
    document["arrays_with_no_axes"] = []


def with_other_bytes(content, chance):
    content, header = bytearray(content), 8 + int.from_bytes(content[:8], "little")
    for _ in range(chance.choice([1, 1, 2, 8])):
        # The document is most of the file, and only its checksum would ever object.
        at = chance.randrange(*chance.choice([(0, 8), (0, 200), (header - 200, header), (0, len(content))]))
        byte = bytes([chance.choice([chance.randrange(256), *b'0123456789"[]{},'])])
        start, end = content[:at], content[at + 1 :]
        content = chance.choice([start + byte + end] * 6 + [start + end, start + byte * 2 + end, start]) or bytearray(9)
    return bytes(content)


def damaged(path, chance):
    if chance.random() < 0.15:
        return with_other_bytes(path.read_bytes(), chance)
    document, arrays = opened(path)
    if arrays and chance.random() < 0.15:
        array = chance.choice(arrays)
        if array.size:
            array.reshape(-1).view(np.uint8)[chance.randrange(array.nbytes)] = chance.choice([1, 2, 127, 255])
        return sealed(document, arrays)
    if chance.random() < 0.3:
        for _ in range(chance.choice([1, 1, 2])):
            mutate(document, chance, document)
        return sealed(document, arrays)
    graph = chance.choice(document["graphs"])
    node = chance.choice(graph["nodes"] or [{"params": {}}])
    parts = [node["params"], node["params"], {"inputs": graph["inputs"]}, {"inputs": graph["inputs"]}, node]
    if is_retyped := chance.random() < 0.4:
        retype(document, chance)
    for _ in range(chance.choice([1, 1, 2, 3]) - is_retyped):
        mutate(document, chance, chance.choice(parts))
    try:
        consistent = json.loads(json.dumps(document))
        make_consistent(consistent)
    except Exception:
        consistent = document
    return sealed(consistent, arrays)


def assert_in_bounds(graph):
    lowered = lowering.lower(graph, TARGET)
    for buffer, layout in (*lowered.outputs, *[x for work in lowered.work for x in work.operands]):
        if buffer is not lowering.POSITIONS and 0 not in layout.shape:
            reaches = [(axis.length - 1) * axis.stride for axis in layout.axes]
            first, last = (layout.offset + sum(end(0, reach) for reach in reaches) for end in (min, max))
            assert 0 <= first <= last < buffer.size, f"{layout} leaves a buffer of {buffer.size}"
        assert buffer.constant is None or (buffer.constant.size, buffer.constant.dtype) == (buffer.size, buffer.dtype)
    for work in lowered.work:
        assert not isinstance(work, lowering.Loop) or {x.layout.shape for x in work.operands} == {work.domain}


class Fuzzer:
    def __init__(self, folder, share):
        self.folder, self.share, self.compiles = folder, share, False
        self.ends = collections.Counter()
        for_cpu, run_kernel, steps = executable._for_cpu, replay.run_kernel, primitive.while_wanted

        def checked_for_cpu(graph):
            assert_in_bounds(graph)
            return for_cpu(graph) if self.compiles else None

        def checked_kernel(op, arrays, params, device):
            results, specs = run_kernel(op, arrays, params, device), op.infer(*arrays, **params)
            require_alike(f"results of {op.name}", results, specs if op.many_outputs else [specs])
            return results

        def some_steps(positions=None):
            yield from itertools.islice(steps(positions), MAX_STEPS)
            if positions is None or next(itertools.islice(positions, MAX_STEPS, None), None) is not None:
                raise rt.errors.CancelledError("Enough.")

        executable._for_cpu, replay.run_kernel = checked_for_cpu, checked_kernel
        primitive.while_wanted = some_steps

    def original(self, chance):
        source = chance.choice(SAMPLES if chance.random() < 0.35 else CASES)
        if source in SAMPLES:
            path = self.folder / source.__name__
            return path if path.exists() else save(path, (made := source())[0], *made[1])
        path = self.folder / source.name
        return path if path.exists() else save(path, lambda *xs: outputs(source, *xs), *sample(source))

    def try_case(self, seed):
        chance, path = random.Random(seed), self.folder / "damaged"
        path.write_bytes(damaged(self.original(chance), chance))
        try:
            program = rt.load_function(path)
        except (rt.errors.FormatError, rt.errors.NotFoundError) as error:
            str(error).encode()
            return "refused"
        if largest_in(program._routine.runner.graph, program._routine.convention.leaves) > MAX_SIZE:
            return "too large to run"
        self.compiles = chance.random() < self.share
        try:
            run(program, np.random.default_rng(seed), with_gradient=chance.random() < 0.3)
        except (rt.errors.IndexingError, rt.errors.LinAlgError, rt.errors.ArgumentError, rt.errors.CancelledError):
            return "raised"
        except rt.errors.KernelError as error:
            # This kernel is the only one that may object to what the rules let through.
            if not str(error).startswith("saved_stretch"):
                raise
            return "raised"
        return "ran compiled" if self.compiles else "ran"


def largest_in(graph, others=()):
    likes = [*graph.inputs, *[y for node in graph.nodes for y in node.outputs], *others]
    inner = [largest_in(body.graph) for node in graph.nodes for body in bodies_in(node.params)]
    inner += [largest_in(node.params["pullback"].graph) for node in graph.nodes if "pullback" in node.params]
    return max([0, *inner, *[np.prod([*filter(None, x.shape)]) for x in likes if hasattr(x, "shape")]])


def run(program, numbers, with_gradient):
    routine, convention = program._routine, program._routine.convention
    floats, leaves = iter(routine.floats.arguments()), []
    for leaf in convention.leaves:
        if type(leaf) is TensorInput:
            leaves.append(rt.asarray(np.asarray(numbers.uniform(-1, 2.5, leaf.shape)).astype(leaf.dtype)))
        else:
            leaves.append(next(floats) if leaf is float else leaf.value)
    for place, is_scalar in routine.scalars:
        if is_scalar and place < len(convention.tensor_places):
            leaves[convention.tensor_places[place]] = leaves[convention.tensor_places[place]].copy()[()]
    args, kwargs = tree.unflatten(convention.structure, leaves)
    sources = [x for x in leaves if isinstance(x, rt.Tensor) and dtypes.is_differentiable(x.dtype) and with_gradient]
    str(program.graph)
    with rt.GradientTape(watch_accessed_variables=with_gradient) as tape:
        tape.watch(sources)
        results = [y for y in tree.flatten(program(*args, **kwargs))[0] if type(y) is rt.Tensor]
    targets = [y for y in results if dtypes.is_differentiable(y.dtype)]
    if sources and targets:
        try:
            results += tape.gradient(targets, sources, list(map(rt.ones_like, targets)), "zero")
        except (rt.errors.NoGradientError, rt.errors.GradientCutError):
            return
    for y in results:
        y.numpy()


def main(first, count, share=0.02):
    warnings.simplefilter("ignore")
    op_names()
    rt.set_default_context(rt.Context("cpu", execution="sync", inline_below=1 << 30))
    with tempfile.TemporaryDirectory() as folder:
        fuzzer = Fuzzer(Path(folder), share)
        for seed in range(first, first + count):
            # After a crash or a hang, the last of these names the case.
            print(f"seed {seed}", file=sys.stderr)
            faulthandler.dump_traceback_later(SECONDS_FOR_A_CASE, exit=True)
            try:
                fuzzer.ends[fuzzer.try_case(seed)] += 1
            except Exception as error:
                fuzzer.ends["wrong"] += 1
                print(f"seed {seed}: {error!r:.400}")
    print(json.dumps(fuzzer.ends))


if __name__ == "__main__":
    main(*map(json.loads, sys.argv[1:]))
