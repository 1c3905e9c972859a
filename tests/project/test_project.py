"""The layering, the public names, the manual and the example."""

import ast
import importlib
import inspect
import os
import re
import types
from collections import Counter

import pytest

import tensorrt_lite as rt
from docs import make_api
from tensorrt_lite import cupy
from tests.support import ROOT, code_of, run_python

PACKAGE = ROOT / "tensorrt_lite"
SNAPSHOT = ROOT / "tests" / "fixtures" / "api.txt"
# Each layer may import those before it.
LAYERS = ["errors", "_base", "io", "_runtime", "_core", "_ops", "_ir", "_compiler", "_autodiff", "_session"]
LAYERS += ["_tracing", "_control", "_attention", "_extension", "_saving", "_diagnosis", "_devices"]
LAYERS += ["linalg", "fft", "special", "random", "nn", "optim", "_checkpoints", "_numpy", "numpy", "cupy"]
LAYERS += ["distributed", "__init__", "__main__"]


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("file", sorted(PACKAGE.rglob("*.py")), ids=lambda file: str(file.relative_to(PACKAGE)))
def test_imports_point_one_way(file):
    layer = LAYERS.index(file.relative_to(PACKAGE).parts[0].removesuffix(".py"))
    for name in imports_of(file):
        package, target, *_ = [*name.split("."), "__init__"]
        assert package not in ("torch", "jax", "tests", "benchmarks")
        assert package != "tensorrt_lite" or LAYERS.index(target) <= layer, name


def test_no_two_classes_share_a_name():
    sources = [file.read_text() for file in PACKAGE.rglob("*.py")]
    names = Counter(name for source in sources for name in re.findall(r"^class _?(\w+)", source, re.MULTILINE))
    assert names["Graph"] == 1
    assert [name for name, count in names.items() if count > 1] == []


def describe(name, thing):
    """A line for a public name and for each that it holds, with parameters and defaults but no annotations."""
    # What is NumPy's own, or has its signature, changes with NumPy.
    origin = inspect.unwrap(thing) if isinstance(thing, types.FunctionType) else thing
    home = thing.__name__ if isinstance(thing, types.ModuleType) else getattr(origin, "__module__", "")
    if not str(home).startswith("tensorrt_lite") or (name.startswith("rt.numpy.") and thing is rt.Tensor):
        return [name]
    if isinstance(thing, types.ModuleType):
        return [
            line for member in sorted(thing.__all__) for line in describe(f"{name}.{member}", getattr(thing, member))
        ]
    if isinstance(thing, type) and issubclass(thing, Exception):
        return [f"{name}({', '.join(base.__name__ for base in thing.__bases__)})"]
    if not callable(thing):
        return [name]
    signature = inspect.signature(thing)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    lines = [f"{name}{inspect.Signature(parameters)}"]
    for member in dir(thing) if isinstance(thing, type) else ():
        lines += [] if member.startswith("_") else describe(f"{name}.{member}", getattr(thing, member))
    return lines


def test_the_public_api_is_the_snapshot():
    for_cupy = [line for name in cupy._transfers.__all__ for line in describe(f"rt.cupy.{name}", getattr(cupy, name))]
    api = "\n".join(describe("rt", rt) + describe("rt.numpy", rt.numpy) + for_cupy) + "\n"
    if os.environ.get("UPDATE_API_SNAPSHOT"):
        SNAPSHOT.write_text(api)
    assert api == SNAPSHOT.read_text(), "If this is meant, and breaks no caller, run with UPDATE_API_SNAPSHOT=1."


def test_classes_whose_parts_are_private_cannot_be_called():
    for kind in rt.Device, rt.Program, rt.Tensor, rt.distributed.Cluster, rt.distributed.Coordinator, rt.numpy.ufunc:
        with pytest.raises(rt.errors.ArgumentTypeError, match=f"{kind.__name__} is not called directly"):
            kind("cpu", 0)
    assert [name for name in dir(rt.linalg) if name[0] != "_"] == rt.linalg.__all__


def test_the_api_reference_is_current_and_describes_every_name():
    pages = make_api.pages()
    assert [line for text in pages.values() for line in text.splitlines() if make_api.MISSING in line] == []
    written = [ROOT / "docs" / "api.md", *(ROOT / "docs" / "api").iterdir()]
    assert {page: page.read_text() for page in written} == pages, "Run `python docs/make_api.py`."
    shown = set(re.findall(r"(?:`await |`|tensorrt_lite\.|\w\.)(\w+)", "".join(pages.values())))
    assert {line.partition("(")[0].rpartition(".")[2] for line in SNAPSHOT.read_text().splitlines()} <= shown


def test_the_links_of_the_manual_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        text = re.sub(r"```.*?```|`[^`]*`", "code", page.read_text(), flags=re.DOTALL)
        for path, section in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / (path or page.name)
            assert target.exists(), (page, path)
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE) if section else [""]
            assert section in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], (page, section)


# The page on clusters runs in tests/distributed, which has started one already.
PAGES = [ROOT / "README.md", *sorted(set((ROOT / "docs").glob("*.md")) - {ROOT / "docs" / "distributed.md"})]


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_examples_of_the_manual_run(page, tmp_path):
    (tmp_path / "page.py").write_text(code_of(page))
    result = run_python("import runpy; runpy.run_path('page.py', run_name='__main__')", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_demo_learns_to_read_digits():
    importlib.import_module("mlxtend")
    result = run_python("import runpy; runpy.run_path('examples/mnist.py', run_name='__main__')")
    assert result.returncode == 0, result.stderr
    device, speed, accuracy = result.stdout.splitlines()
    assert device == "device: cpu:0"
    assert re.fullmatch(r"samples per second: [0-9,]+", speed)
    assert float(accuracy.removeprefix("test accuracy: ")) >= 0.92
    assert "100%" in result.stderr
    assert "Warning" not in result.stderr


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`([\w/]+\.py|\w+/\w+)`", (ROOT / "docs" / "architecture.md").read_text())
    files = [
        file.as_posix() for file in (*PACKAGE.rglob("*.py"), *(ROOT / "tests").rglob("*.py"), *ROOT.glob("docs/*.py"))
    ]
    assert len(named) > 30
    assert [name for name in named if not any(file.endswith(f"/{name.removesuffix('.py')}.py") for file in files)] == []
