"""Finding the line of a test's code that is marked with the comment `planted`."""

import inspect
import traceback

import pytest

import tensorrt_lite as rt

eager_and_traced = pytest.mark.parametrize("wrap", [lambda f: f, rt.function], ids=["eager", "traced"])


def planted_line(function):
    lines, first = inspect.getsourcelines(function)
    (number,) = [number for number, line in enumerate(lines, first) if line.rstrip().endswith("# planted")]
    return number


def planted_place(function):
    return f"{inspect.getsourcefile(function)}:{planted_line(function)}:"


def assert_names_planted_line(error, function):
    """The message or its notes name that line, and no other of the file."""
    text = "".join(traceback.format_exception_only(error))
    assert planted_place(function) in text, text
    assert text.count(inspect.getsourcefile(function)) == 1, text
