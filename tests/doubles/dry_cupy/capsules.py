"""Redirects a Cython module's functions to Python, for callers in Cython as well as in Python.

Cython modules call each other through the capsules in `__pyx_capi__`. A ctypes callback cannot raise, so
each capsule gets a generated C function that calls the stub and lets its exception through.
"""

import ctypes
import importlib
import re

from tests.doubles.dry_cupy import scratch

# C type: its code for Py_BuildValue.
_CODES = {"int": "i", "unsigned int": "I", "intptr_t": "l", "size_t": "k", "PyObject *": "O"}
_PRELUDE = """
#include <stddef.h>
#include <stdint.h>
typedef void PyObject;
typedef struct { int count, value; } Optional;
PyObject *PyObject_CallFunction(PyObject *, const char *, ...);
long PyLong_AsLong(PyObject *);
void Py_DecRef(PyObject *);
static long number(PyObject *result, long failure) {
    if (!result) return failure;
    long value = PyLong_AsLong(result);
    Py_DecRef(result);
    return value;
}
"""

_signature_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_set_pointer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetPointer", ctypes.pythonapi)
)


def _forwarder(name, signature):
    """C source for a function of this signature that calls the Python object `stub_<name>`."""
    returns, parameters = re.fullmatch(r"(.*?) ?\((.*)\)", signature).groups()
    declared, codes, passed, optional = [], "", "", False
    for index, parameter in enumerate(parameters.split(", ") if parameters != "void" else []):
        if "__pyx_skip_dispatch" in parameter:
            declared.append("int skip_dispatch")
        elif "__pyx_optional_args" in parameter:
            declared.append("Optional *optional")
            optional = True
        else:
            declared.append(f"{parameter} a{index}")
            codes += _CODES[parameter]
            passed += f", a{index}"
    call = f'PyObject_CallFunction(stub_{name}, "({codes})"{passed})'
    if optional:
        call = f'optional ? PyObject_CallFunction(stub_{name}, "({codes}i)"{passed}, optional->value) : {call}'
    if returns.endswith("*"):
        returns = "PyObject *"
    else:
        # The values after which Cython looks for an exception.
        call = f"number({call}, {-2 if name == 'funcGetAttribute' else -1 if returns == 'int' else 0})"
    return f"PyObject *stub_{name};\n{returns} call_{name}({', '.join(declared) or 'void'}) {{ return {call}; }}\n"


def _missing(name):
    def refuse(*args, **kwargs):
        raise NotImplementedError(f"dry CuPy has no stub for {name}")

    return refuse


def _can_forward(signature):
    returns, _, parameters = signature.removesuffix(")").partition("(")
    known = all(p in _CODES or p == "void" or "__pyx_" in p.split()[-1] for p in parameters.split(", "))
    return known and (returns.strip() in _CODES or returns.endswith("*"))


def replace(module_name, stubs, keep):
    """Send the module's functions to the same-named methods of `stubs`. The others raise, except for `keep`."""
    module = importlib.import_module(module_name)
    signatures = {name: _signature_of(capsule).decode() for name, capsule in module.__pyx_capi__.items()}
    names = [name for name, text in signatures.items() if "(" in text and name not in keep and _can_forward(text)]
    source = _PRELUDE + "".join(_forwarder(name, signatures[name]) for name in names)
    library = ctypes.PyDLL(scratch.build_library(source))
    for name in names:
        stub = getattr(stubs, name, None) or _missing(name)
        setattr(module, name, stub)
        # A test may patch the attribute, and the library's reference must outlive that.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(stub))
        ctypes.py_object.in_dll(library, f"stub_{name}").value = stub
        _set_pointer(module.__pyx_capi__[name], ctypes.cast(library[f"call_{name}"], ctypes.c_void_p))
