"""What the loader refuses, also where the checksum is right."""

import json
import os

import numpy as np
import pytest
import safetensors.numpy

import tensorrt_lite as rt
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._ir.graph import Symbol
from tensorrt_lite._saving import fields
from tensorrt_lite._saving.validation import checked_outputs, find_op
from tensorrt_lite.errors import FormatError
from tests.saving import samples
from tests.saving.samples import drawn, opened, save, sealed
from tests.support import assert_close, run_python
from tests.support.examples import CASES, sample


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "f", lambda x: x[1:] * 2, drawn(3))


def assert_refused(path, content, text):
    path.write_bytes(content)
    with pytest.raises(FormatError, match=text):
        rt.load_function(path)


def nodes_of(document, op):
    return [node for graph in document["graphs"] for node in graph["nodes"] if node["op"] == op]


def test_every_example_passes_its_schema():
    for case in CASES:
        inputs = [Symbol(array, None) for array in sample(case)]
        assert checked_outputs(case.op, inputs, case.params), case.name


def f8(*shape):
    return np.zeros(shape)


def i8(*shape):
    return np.zeros(shape, np.int64)


TOTAL = {"keepdims": False, "dtype": rt.float64}


@pytest.mark.parametrize(
    ("name", "inputs", "params", "text"),
    [
        ("add", [f8()], {}, "expected 2 inputs"),
        ("add", [f8(2), f8(3)], {}, "do not broadcast"),
        ("sin", [f8()], {"x": 1}, "expected the params"),
        ("left_shift", [f8(), f8()], {}, "not defined for"),
        ("slice", [f8(3)], {"window": ((1, 3, 1),)}, "a window inside its input"),
        ("slice", [f8(3)], {"window": ((0, 2, -1),)}, "a window inside its input"),
        ("slice", [f8(3)], {"window": ((-1, 0, 1),)}, "a window inside its input"),
        ("slice", [f8(3)], {"window": ((0, 9, 0),)}, "a window inside its input"),
        ("slice", [f8(3)], {"window": ((0, True, 1),)}, "a window inside its input"),
        ("update_slice", [f8(3), f8()], {"window": ()}, "a window inside its input"),
        ("embed", [f8(1)], {"window": ((0, 2, 1),), "shape": (3,)}, "that its input fills"),
        ("reshape", [f8(3)], {"shape": (2, 2)}, "a shape that its input fills"),
        ("reshape", [f8(3)], {"shape": (-1, -3)}, "expected a shape"),
        ("permute_dims", [f8(2, 3)], {"order": (1, 1)}, "an order of the axes"),
        ("roll", [f8(2, 3)], {"shifts": (1,)}, "a shift for each axis"),
        ("concat", [f8(2), f8(3)], {"axis": 0, "starts": (0, 2, 9)}, "its starts"),
        ("concat", [f8(2), i8(3)], {"axis": 0, "starts": (0, 2, 5)}, "one dtype"),
        ("matmul", [f8(2, 3), f8(4, 2)], {"tf32": False}, "cannot multiply"),
        ("matmul", [f8(2, 2), f8(2, 2).astype("float32")], {"tf32": False}, "one dtype"),
        ("sum", [f8(2, 3)], {"axes": (1, 0), **TOTAL}, "in order"),
        ("sum", [f8(2, 3)], {"axes": (-1,), **TOTAL}, "distinct axes"),
        ("max", [i8(2)], {"axes": (0,), **TOTAL}, "the dtype of its input"),
        ("check_index", [i8(2)], {"lowest": 0, "length": 2**63}, "as length"),
        ("check_index", [i8(2)], {"lowest": "0); x(", "length": 2}, "as lowest"),
        ("check_index", [i8(2)], {"lowest": -3, "length": 2}, "from -length to 0"),
        ("gather", [f8(3), f8(2)], {"axis": 0}, "int64"),
        ("gather", [f8(0), i8(2)], {"axis": 0}, "length 0"),
        ("irfft", [f8(2)], {"axes": (0,), "length": 9, "norm": "ortho"}, "is the spectrum"),
        ("update_part", [f8(2) * 1j, f8(2)], {"part": "data"}, "real or imag"),
        ("solve", [f8(2, 2), f8(2, 1), f8(2, 2), i8(1)], {"of_adjoint": False}, "among the factors"),
        ("diagonal", [f8(2, 2)], {"offset": 2**31}, "to 2147483647 as offset"),
        ("call", [f8()], {}, "never part of one"),
        ("cofactors", [f8(2, 2)] * 10, {}, "more than 8 directions"),
        ("concat", [], {"axis": 0, "starts": (0,)}, "an axis of its input"),
        ("is_last_write", [i8(2)] * 2, {"lengths": (2**30, 2**30), "shared": 0}, "elements is .* and the limit is"),
        ("astype", [f8() * 1j], {"dtype": rt.float64}, "drops no imaginary part"),
        ("polygamma", [f8()], {"order": 10**9}, "from 1 to 170"),
        ("iota", [], {"shape": (0, 2**20, 2**20)}, "elements is .* and the limit is"),
    ],
)
def test_an_op_is_held_to_what_its_callers_guarantee(name, inputs, params, text):
    with pytest.raises(FormatError, match=text):
        checked_outputs(find_op(name), [Symbol(array, None) for array in inputs], params)


@pytest.mark.parametrize(
    ("make", "op", "change", "text"),
    [
        (samples.windows, "roll", {"op": "other"}, "there is no op 'other'"),
        (samples.windows, "roll", {"inputs": [10_000]}, "values before it"),
        (samples.windows, "roll", {"inputs": [-1]}, "values before it"),
        (samples.windows, "roll", {"outputs": [["float32", [3, 4]]]}, r"expected float64\[3, 4\] among the outputs"),
        (samples.windows, "roll", {"outputs": [["object", [3, 4]]]}, "expected one of bool"),
        (samples.windows, "roll", {"more": 1}, "expected an object with"),
        (samples.loops, "scan", {"length": 9}, "should have length 9"),
        (samples.loops, "scan", {"body": ["body", 1]}, "earlier graphs"),
        (samples.loops, "cond", {"if_true": ["body", 0]}, "inputs of a branch"),
        (samples.loops, "while_loop", {"constants": 0}, "among the predicates"),
        (samples.custom_gradients, "custom_gradient", {"sources": 0}, "inputs of the gradient"),
    ],
)
def test_a_changed_node_is_refused(path, make, op, change, text):
    f, arguments = make()
    document, arrays = opened(save(path, f, *arguments))
    node = nodes_of(document, op)[0]
    (node["params"] if change.keys() <= node["params"].keys() else node).update(change)
    assert_refused(path, sealed(document, arrays), f"graph .*: node .*{text}")


def test_a_loop_needs_no_input(path):
    save(path, lambda x: x + rt.scan(lambda state, _: (None, rt.ones(2)), None, length=3)[1], np.ones(2))
    assert_close(rt.load_function(path)(np.ones(2)), np.full((3, 2), 2.0))


def test_positions_that_have_passed_no_check_get_one(path):
    document, arrays = opened(save(path, lambda x, at: x[at], drawn(3), np.array([0])))
    nodes_of(document, "check_index")[0]["params"]["length"] = 100
    path.write_bytes(sealed(document, arrays))
    with pytest.raises(IndexError, match="less than 3"):
        rt.load_function(path)(drawn(3), np.array([50])).numpy()


def test_pivots_stay_inside_their_matrix(path):
    a, b, solve = rt.eye(2), drawn(2, 1), find_op("solve_or_nan")
    save(path, lambda at: apply(solve, a, b, a, at, of_adjoint=False), np.zeros(2, np.int32))
    assert_close(rt.load_function(path)(np.array([2**30, 2**30], np.int32)), b[::-1])


def test_no_changed_byte_and_no_cut_goes_unnoticed(path):
    content = path.read_bytes()
    header = 8 + int.from_bytes(content[:8], "little")
    for at in [*range(200), *range(200, header - 200, 37), *range(header - 200, len(content))]:
        assert_refused(path, content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :], "cannot load")
        assert_refused(path, content[:at], "cut short|damaged")


def test_other_files_and_newer_ones_are_told_apart(path):
    document, arrays = opened(path)
    assert_refused(path, sealed(document, arrays, version="2"), "version 2, which is newer .* Upgrade")
    assert_refused(path, sealed(document, arrays, sha256="0"), "checksum does not match")
    assert_refused(path, safetensors.numpy.save({"w": np.ones(1)}), "a safetensors file, but not a saved function")
    assert_refused(path, b"import os\n" * 9, "not a saved function")
    os.mkfifo(path.with_name("pipe"))
    for other in (path.parent, path.with_name("pipe")):
        with pytest.raises(FormatError, match="not a file"):
            rt.load_function(other)
    with pytest.raises(FileNotFoundError):
        rt.load_function(path.with_name("absent"))


def test_sizes_past_the_limits_are_refused_unread(path, monkeypatch):
    monkeypatch.setattr(safetensors, "safe_open", None)
    for header, size, text in [
        (8, fields.MAX_FILE_BYTES + 1, "file"),
        (fields.MAX_HEADER_BYTES + 1, 1 << 27, "header"),
    ]:
        path.write_bytes(header.to_bytes(8, "little"))
        os.truncate(path, size)
        with pytest.raises(FormatError, match=f"size of the {text} in bytes is .* the limit is"):
            rt.load_function(path)
    path.unlink()


def test_counts_and_depths_past_the_limits_are_refused(path):
    document, arrays = opened(path)
    crowded = document["graphs"][0] | {"nodes": [0] * (fields.MAX_NODES // 2 + 1)}
    assert_refused(path, sealed(document | {"graphs": [crowded] * 2}, arrays), "number of nodes is 200,002")
    assert_refused(path, sealed("[" * 100_000, arrays), "nested too deeply")
    deep = json.loads('["list", [' * 33 + "]]" * 33)
    assert_refused(path, sealed(document | {"results": deep}, arrays), "depth of a pytree is 33")
    power = {"arguments": [], "steps": [["constant", 10**9], ["pow", [0, 0]]], "guards": []}
    assert_refused(path, sealed(document | {"floats": power}, arrays), "should have a float")


@pytest.mark.parametrize(("uses", "text"), [(1, "depth of graphs within graphs is 17"), (9, "with each use of a body")])
def test_bodies_that_multiply_are_counted(path, uses, text):
    (document, arrays), truth = opened(path), ["bool", []]
    copy = {"op": "copy", "inputs": [0], "params": {}, "outputs": [truth], "stack": 0, "marks": []}
    graphs = [{"inputs": [truth], "constants": [], "nodes": [copy], "outputs": [1], "extends": None}]
    for inner in range(20):
        params = {"body": ["body", inner], "constants": 0, "streams": ["tuple", []]}
        graphs.append(graphs[0] | {"nodes": [copy | {"op": "while_loop", "params": params}] * uses})
    assert_refused(path, sealed(document | {"graphs": graphs}, arrays), text)


def test_its_text_stays_text(path):
    document, arrays = opened(path)
    for frame in document["frames"]:
        frame[3] = "*/ \x1b[2J\n#error \ud800"
    path.write_bytes(sealed(document, arrays))
    loaded = rt.load_function(path)
    assert (
        loaded._routine.runner.graph.nodes[0].site.source() == "*/ ?[2J #error ?"
        and "#error" not in loaded.kernels("c")[0]
    )


def test_damaged_copies_end_in_our_error_or_in_a_program_that_runs():
    done = run_python("from tests.saving import fuzzer; fuzzer.main(0, 500, 0.04)", timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    *findings, summary = done.stdout.splitlines()
    ends = json.loads(summary)
    assert not findings and ends["refused"] > 200 and ends["ran"] > 100 and ends["ran compiled"] > 2
