"""Loading modules of ops, from files and from installed plug-ins."""

import sys

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._extension import library
from tensorrt_lite._ops import declare_all
from tensorrt_lite.errors import ArgumentError, LibraryError
from tests.support import assert_close

HEAD = "import tensorrt_lite as rt\n"


def defines(name, factor=2):
    return f"rt.define_op({name!r}, lambda x: x * {factor})\n"


@pytest.fixture(autouse=True)
def clean_tables(monkeypatch, tmp_path):
    defined, modules = dict(library.DEFINED), set(sys.modules)
    monkeypatch.setattr(library, "_loaded", {})
    monkeypatch.syspath_prepend(tmp_path)
    yield
    library.DEFINED.clear()
    library.DEFINED.update(defined)
    for name in set(sys.modules) - modules:
        if str(tmp_path) in str(getattr(sys.modules[name], "__file__", "")):
            del sys.modules[name]


def test_an_op_may_have_the_name_of_any_primitive_as_a_later_release_may_add_its_own(tmp_path):
    library.DEFINED.clear()
    taken = [*declare_all(), "call", "pack", "unpack"]
    ops = [rt.define_op(name, lambda x, y: x + y, vjp=lambda g, x, y: (g, g)) for name in taken]

    def chain(x, y):
        for op in ops:
            x = op(x, y)
        return rt.sin(x)

    x, y, traced = rt.asarray([0.0, 2.0]), rt.ones(2), rt.function(chain)
    rt.save_function(tmp_path / "chain", traced.lower(x, y))
    for f in chain, traced, rt.load_function(tmp_path / "chain"):
        with rt.check_numerics(), rt.transfer_guard("raise"):
            f(x, y)
        result, pullback = rt.vjp(f, x, y)
        assert_close(result, np.sin(x.numpy() + len(ops)))
        assert_close(pullback(y)[1], len(ops) * np.cos(x.numpy() + len(ops)))


def test_a_library_runs_once_however_it_is_spelled(tmp_path, monkeypatch, capsys):
    (tmp_path / "ops.py").write_text(HEAD + "print('ran')\n" + defines("double") + defines("triple", 3))
    (tmp_path / "link.py").symlink_to(tmp_path / "ops.py")
    monkeypatch.chdir(tmp_path)
    ops = rt.load_library(tmp_path / "ops.py")
    assert ops is rt.load_library("ops.py") is rt.load_library("./link.py")
    assert (sorted(vars(ops)), ops.triple(2.0).item(), capsys.readouterr().out) == (["double", "triple"], 6, "ran\n")


@pytest.mark.parametrize(
    ("fault", "text"),
    [
        ("raise KeyError('oops')\n", "KeyError: 'oops'"),
        (defines("first"), "twice"),
        (defines("taken"), "test_libraries has an op named 'taken'"),
        ("rt.load_library(__file__)\n", "loads itself"),
    ],
)
def test_a_library_that_fails_defines_nothing_and_can_be_repaired(tmp_path, fault, text):
    rt.define_op("taken", np.sin)
    (tmp_path / "companion.py").write_text(HEAD + defines("second"))
    file, sound = tmp_path / "ops.py", HEAD + "import companion\n" + defines("first")
    file.write_text(sound + fault)
    with pytest.raises(LibraryError, match=text):
        rt.load_library(file)
    assert not {"first", "second"} & set(library.DEFINED)
    file.write_text(sound)
    assert sorted(vars(rt.load_library(file))) == ["first", "second"]
    with pytest.raises(ArgumentError, match="already"):
        rt.define_op("first", np.sin)


def test_a_cell_that_runs_again_is_no_clash():
    notebook = {"__name__": "notebook"}
    for number, factor in enumerate((2, 3)):
        exec(compile(f"{HEAD}op = {defines('scale', factor)}", f"<cell {number}>", "exec"), notebook)
        assert notebook["op"](1.0) == factor


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_an_installed_plug_in_is_found_by_name(tmp_path, is_imported_first):
    package, metadata = tmp_path / "optics_ops", tmp_path / "optics_ops-1.0.dist-info"
    package.mkdir(), metadata.mkdir()
    (package / "__init__.py").write_text("from . import lenses\n")
    (package / "lenses.py").write_text(HEAD + defines("magnify", 10))
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: optics-ops\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[tensorrt_lite.ops]\noptics = optics_ops\n")
    if is_imported_first:
        __import__("optics_ops")
    assert rt.load_library("optics").magnify(2.0) == 20
    with pytest.raises(LibraryError, match="'optics'"):
        rt.load_library("optcs")


def test_a_folder_is_loaded_as_a_package(tmp_path):
    (package := tmp_path / "kit").mkdir()
    (package / "__init__.py").write_text("from . import part\n")
    (package / "part.py").write_text(HEAD + defines("halve", 0.5))
    assert rt.load_library(package).halve(3.0) == 1.5


def test_what_is_no_library_is_explained(tmp_path):
    (tmp_path / "ops.so").write_bytes(b"\x7fELF")
    (tmp_path / "broken.py").write_text("def (")
    for name, text in [("missing.py", "no file"), ("ops.so", "ctypes"), ("broken.py", "SyntaxError")]:
        with pytest.raises(LibraryError, match=text):
            rt.load_library(tmp_path / name)


def test_a_package_that_failed_is_loaded_whole_at_the_next_attempt(tmp_path):
    (package := tmp_path / "pack").mkdir()
    (package / "ops.py").write_text(HEAD + defines("packed"))
    (package / "front.py").write_text("from . import ops\n")
    (package / "__init__.py").write_text("from . import front\nraise KeyError\n")
    with pytest.raises(LibraryError):
        rt.load_library(package)
    (package / "__init__.py").write_text("from . import front\n")
    assert rt.load_library(package).packed(2.0) == 4
    assert rt.load_library(package / "__init__.py") is rt.load_library(package)
