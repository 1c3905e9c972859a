"""The calls that a traced body makes: which code each reaches, and what that code is given."""

import contextlib
import enum
import functools
import inspect
import logging
import operator
import string
from abc import ABCMeta
from collections.abc import Callable
from types import FunctionType, GeneratorType, MethodType
from typing import Any, final

import numpy as np

from tensorrt_lite._base.blocks import is_exit
from tensorrt_lite._base.tree import Model, map_leaves
from tensorrt_lite._core.dispatch import is_cupy_array
from tensorrt_lite._core.eager import EAGER
from tensorrt_lite._core.scope import Override
from tensorrt_lite._tracing.accesses import Accesses, BodyRun, leaves_of, tensors_in
from tensorrt_lite._tracing.breaks import OUR_API
from tensorrt_lite._tracing.call.arguments import unwrap
from tensorrt_lite._tracing.guards import outside as links
from tensorrt_lite._tracing.guards.authors import is_ours
from tensorrt_lite._tracing.guards.outside import MISSING, is_array, is_atom
from tensorrt_lite._tracing.guards.purity import (
    CONTAINERS,
    LAZY,
    MUTATORS,
    Purity,
    is_cupys,
    purity_of,
    purity_of_method,
)
from tensorrt_lite._tracing.guards.reading import (
    BOUND_IN_C,
    CACHED,
    UnknownError,
    is_method_in_c,
    look_up,
    name_of,
    owner_of,
)
from tensorrt_lite._tracing.guards.rewriting import Invocation, Keywords, Operands
from tensorrt_lite._tracing.numpy_calls import NumPyCalls

_ITERATORS = (iter, enumerate, zip, reversed)
_OPERATORS_IN_PLACE = {
    getattr(operator, name) for name in dir(operator) if name[0] == "i" and hasattr(operator, name[1:])
}
_OPERATORS_IN_PLACE |= {operator.iand, operator.ior}
# The methods of a module that set a flag in it and in all its layers.
_FLAGS = {"train": ("training", True), "eval": ("training", False), "freeze": ("_is_frozen", True)}
_FLAGS |= {"unfreeze": ("_is_frozen", False)}
# The others go through the tensors and arrays that a module holds too.
_BY_STRUCTURE = {*_FLAGS, "parameters", "modules", "forward", "__call__", "__init__", "__len__", "__iter__"}
_CONSUMERS = {"list", "tuple", "dict", "deque", "OrderedDict", "fromkeys", "next", "__new__"}
_LOGGERS = (logging.Logger, logging.RootLogger)
_LEVELS = {logging.Logger.debug: logging.DEBUG, logging.Logger.info: logging.INFO}
_SEEDED = ("default_rng", "RandomState", "Random")


def _read_cached(f: Any, key: tuple[Operands, tuple[Any, ...], int]) -> Any:
    """After the cache has been cleared, the body has to fill it."""
    args, keywords, size = key
    return f(*args, **dict(keywords)) if f.cache_info().currsize >= size else MISSING


def _call_method(name: str, receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(receiver, name)(*args, **kwargs)


def _takes_callbacks(f: Any) -> bool:
    """Whether a function of ours passes its arguments on to the user's code."""
    home = inspect.unwrap(f, stop=lambda x: not is_ours(vars(x)["__wrapped__"])) if type(f) is FunctionType else f
    place = home.__code__.co_filename if type(home) is FunctionType else type(home).__module__
    return any(word in place for word in ("_autodiff", "_control", "_tracing", "_layers", "_module"))


@final
class Calls:
    def __init__(self, call: BodyRun, accesses: Accesses) -> None:
        self._call, self._accesses = call, accesses
        self._reader, self._stand_ins, self._arrays = call.reader, call.stand_ins, call.stand_ins.arrays
        self._outside, self._numpy = call.reader.outside, NumPyCalls(call, accesses, self.prepare)

    def prepare(self, f: Any, args: Operands, kwargs: Keywords) -> Invocation:
        """What to call in place of `f`, and on what."""
        reader = self._reader
        if is_exit(f) or (f is operator.call and args and is_exit(args[0])):
            return f, args, kwargs
        f, args, kwargs, is_method = self._unbound(f, args, kwargs)
        if is_method and is_cupy_array(args[0]):
            # Whether these are in C or in Python depends on the build.
            return self._numpy.method(f, self._stand_ins.in_use(args[0]), args[1:], kwargs)
        if reader.is_readable(f) and not is_cupys(f):
            reader.enter(f)
            return f, args, kwargs
        if not callable(f):
            return f, args, kwargs
        args = tuple(map(self._stand_ins.in_use, args))
        if (prepared := self._reflective(f, args, kwargs)) is not None:
            return prepared
        if is_method_in_c(f):
            return self._method(f, args, kwargs)
        if isinstance(f, type) and reader.has_users_code(f) and not is_ours(f) and not is_cupys(f):
            reader.use(f)
            is_own = any(reader.is_readable(getattr(f, name)) for name in ("__init__", "__new__"))
            by = Purity.OURS if any(map(is_ours, f.__mro__)) else Purity.PASSES
            if not is_own and issubclass(f, CONTAINERS):
                self._accesses.consumed(args, in_pairs=issubclass(f, dict))
            args, kwargs = (args, kwargs) if is_own else self._accesses.passed((args, kwargs), by)
            return f, args, kwargs
        if self._is_cached(f, args, kwargs) or self._is_silent(f, args):
            return f, args, kwargs
        if type(f).__module__ in ("typing", "types") and isinstance(origin := getattr(f, "__origin__", None), type):
            return f, *self.prepare(origin, args, kwargs)[1:]
        purity = purity_of(f)
        if type(f) in (operator.attrgetter, operator.itemgetter) and reader.is_made_by_a_library(f):
            purity = Purity.OPERATES
        if purity is Purity.UNKNOWN and self._is_repeatable(f, args, kwargs, is_method):
            return f, *self._for(Purity.COMPUTES, f, args, kwargs)
        if purity is Purity.UNTRACEABLE:
            self._call.stop(f"it calls {getattr(f, '__name__', name_of(f))}, which cannot be part of a graph")
            return f, *self._stand_ins.exported((args, kwargs))
        if purity is Purity.UNKNOWN:
            raise UnknownError(f"it calls {name_of(f)}, which is not known to be pure")
        if purity is not Purity.NUMPY:
            reader.use(f, purity)
        if purity is Purity.OURS:
            return self._ours(f, args, kwargs)
        return (
            self._numpy.function(f, args, kwargs)
            if purity is Purity.NUMPY
            else (f, *self._for(purity, f, args, kwargs))
        )

    def _is_cached(self, f: Any, args: Operands, kwargs: Keywords) -> bool:
        """Whether it is a call of `functools.cache` whose result stays there, so that a guard can ask for it."""
        if type(f) is not CACHED:
            return False
        key = args, tuple(kwargs.items())
        is_known = all(
            is_atom(x) or self._outside.get(x) or isinstance(x, enum.Enum) for x in (*args, *kwargs.values())
        )
        if not self._outside.get(f) or not is_known or tensors_in(key):
            return False
        if (info := f.cache_info()).maxsize is not None and info.currsize >= info.maxsize:
            return False
        self._reader.use(key)
        try:
            # What the cache keeps outlives the trace.
            with Override(interpreter=EAGER):
                f(*args, **kwargs)
                self._outside.read(f, _read_cached, (*key, f.cache_info().currsize), f"the result of {f.__name__}")
        except Exception:
            self._call.leave_replay(f"{f.__name__} raises, which its cache does not keep")
            raise
        return True

    def _is_silent(self, f: Any, args: Operands) -> bool:
        """Whether it logs below the logger's level."""
        level = _LEVELS.get(f) if type(f) is FunctionType else None
        if level is None or not args or type(args[0]) not in _LOGGERS or not self._outside.get(args[0]):
            return False
        return not self._outside.read(args[0], logging.Logger.isEnabledFor, level, "the level of {}")

    def _unbound(self, f: Any, args: Operands, kwargs: Keywords) -> tuple[Any, Operands, Keywords, bool]:
        """The code beneath methods, partials and callable objects."""
        reader, is_method = self._reader, False
        while type(f) is not FunctionType:
            kind = type(f)
            if f is operator.call and args:
                f, args = args[0], args[1:]
            elif kind is MethodType or kind is functools.partial:
                f, first, keywords = reader.taken_apart(f)
                args, kwargs, is_method = (*first, *args), keywords | kwargs, kind is MethodType
            elif isinstance(f, type) or kind in (*BOUND_IN_C, CACHED, np.ufunc) or not callable(f):
                break
            elif (body := look_up(kind.__mro__, "_inlined")) is not MISSING and is_ours(kind):
                if (inlined := body(f)) is None:
                    break
                reader.use(f, Purity.OURS)
                f, args = inlined[0], (*inlined[1:], *map(unwrap, args))
            elif not is_cupys(f) and reader.is_readable(method := reader.member(reader.class_of(f), "__call__")):
                f, args = method, (f, *args)
            elif issubclass(kind, Model):
                reader.attribute(f, "forward")
                f = f.forward
            else:
                break
        if is_method and args and getattr(f, "__name__", "") == "get" and not reader.is_readable(f):
            reader.adopt_if_config(f, args[0])
        return f, args, kwargs, is_method

    def _is_repeatable(self, f: Any, args: Operands, kwargs: Keywords, is_method: bool) -> bool:
        """A method of an object that known code has made, or what makes a generator from a seed."""
        if is_method:
            return self._reader.knows_all and self._reader.is_made_by_a_library(args[0])
        is_generator = getattr(f, "__name__", "") in _SEEDED and f.__module__.startswith(("numpy.random", "random"))
        return is_generator and [type(x) for x in (*args, *kwargs.values())] == [int]

    def _for(self, purity: Purity, f: Any, args: Operands, kwargs: Keywords) -> tuple[Operands, Keywords]:
        accesses, name = self._accesses, getattr(f, "__name__", "")
        if any(f is x for x in _ITERATORS):
            return tuple(map(accesses.iterated, args)), {name: accesses.iterated(x) for name, x in kwargs.items()}
        if name in ("str", "repr", "ascii", "format", "format_map"):
            if is_method_in_c(f) and any({".", "["} & set(x or "") for _, x, *_ in string.Formatter().parse(args[0])):
                raise UnknownError("it has a format read attributes or items")
            return accesses.formatted((args, kwargs))  # type: ignore[no-any-return]
        if purity is Purity.COMPUTES:
            accesses.need_numbers((args, kwargs), name_of(f))
        if name in LAZY:
            self._numpy.pin((args, kwargs))
        if name == "attrgetter":
            self._reader.asked_for |= {tuple(str(path).split(".")) for path in args}
            self._reader.note_store()
        if name in MUTATORS and args and not is_method_in_c(f):
            args = accesses.changed(args[0]), *args[1:]
        if name in _CONSUMERS:
            accesses.consumed(
                (*args[: 1 if name == "next" else None], *[kwargs[x] for x in kwargs if x == "iterable"]),
                in_pairs="dict" in name.lower(),
            )
        return accesses.passed((args, kwargs), purity)  # type: ignore[no-any-return]

    # Functions that do what an instruction does

    def _reflective(self, f: Any, args: Operands, kwargs: Keywords) -> Invocation | None:
        accesses, count = self._accesses, -1 if kwargs else len(args)
        if (f is getattr and count in (2, 3)) or (f is hasattr and count == 2):
            example = accesses.example_of(args[0])
            if example is not args[0] and (f is hasattr or not hasattr(example, args[1])):
                args = example, *args[1:]
            accesses.attribute(args[0], str(args[1]))
        elif f is setattr and count == 3:
            holder, value = accesses.set_attribute(args[0], str(args[1]), args[2])
            args = holder, args[1], value
        elif f is vars and count == 1:
            accesses.attribute(args[0], "__dict__")
        elif f is len and count == 1:
            accesses.length(args[0])
        elif f is operator.getitem and count == 2:
            args = accesses.item(*args)
        elif f is operator.setitem and count == 3:
            args = accesses.set_item(*args)
        elif f is operator.delitem or (inspect.isbuiltin(f) and f in _OPERATORS_IN_PLACE and count == 2):
            holder = accesses.written(*args) if is_array(args[0]) else accesses.changed(args[0])
            args = accesses.passed((holder, *args[1:]))
        elif (f is type and count == 1) or (f is isinstance and count == 2):
            return self._by_class(f, args)
        elif f is type or f is operator.is_ or f is operator.is_not:
            raise UnknownError(f"it calls {name_of(f)}")
        elif f is callable and count == 1:
            self._reader.member(self._reader.class_of(args[0]), "__call__")
        elif f is issubclass and count == 2:
            self._ask(issubclass, *args)
        elif f is not super:
            return None
        return f, args, kwargs

    def _ask(self, question: Callable[[Any, Any], bool], thing: Any, kinds: Any) -> None:
        """Guard the answer, which a new base, a registration or a protocol's attribute may change."""
        if type(kinds) is tuple:
            self._reader.use(kinds, Purity.PASSES)
        hooks: list[Any] = [getattr(type(x), f"__{question.__name__[2:]}check__", None) for x in leaves_of(kinds)]
        for hook in filter(self._reader.is_readable, hooks):
            # It is watched in its turn, and a guard must not call it.
            return self._reader.enter(hook)
        if isinstance(thing, type):
            self._outside.root(thing, thing.__name__)
        with contextlib.suppress(TypeError):  # The body's own call raises it.
            self._outside.read(thing, question, kinds, "the class of {}")

    def _by_class(self, f: Any, args: Operands) -> Invocation:
        thing, rest = self._accesses.example_of(args[0]), args[1:]
        kind = self._reader.class_of(thing)
        for meta in {type(x) for x in leaves_of(rest) if isinstance(x, type)}:
            self._reader.implicitly_calls_class(meta, "__instancecheck__")
        if rest and self._outside.get(thing):
            self._ask(isinstance, thing, *rest)
        elif rest:
            self._reader.use(rest[0] if type(rest[0]) is tuple else None, Purity.PASSES)
            if all(isinstance(x, ABCMeta) and not getattr(x, "_is_protocol", False) for x in leaves_of(rest)):
                self._ask(issubclass, kind, *rest)
        return f, (thing, *rest), {}

    # Methods in C

    def _method(self, f: Any, args: Operands, kwargs: Keywords) -> Invocation:
        accesses, reader, name, owner = self._accesses, self._reader, f.__name__, owner_of(f)
        if type(f) in BOUND_IN_C and isinstance(f.__self__, type) and owner is not type:
            # Such as `object.__new__` and `dict.fromkeys`.
            purity = purity_of_method(owner, name)
            if purity is Purity.UNKNOWN:
                raise UnknownError(f"it calls {name_of(f)}")
            return f, *self._for(purity, f, args, kwargs)
        if type(f) in BOUND_IN_C:
            f, args = vars(owner).get(name, f), (self._stand_ins.in_use(reader.receiver_of(f)), *args)
            if type(f) in BOUND_IN_C:
                raise UnknownError(f"it calls {name_of(f)}")
        if not args:
            return f, args, kwargs
        receiver, rest, count = args[0], args[1:], -1 if kwargs else len(args) - 1
        purity = purity_of_method(owner, name)
        if name == "__getattribute__" and count == 1:
            accesses.attribute(receiver, rest[0], is_plain=True)
        elif name == "__setattr__" and count == 2:
            receiver, value = accesses.set_attribute(receiver, *rest, by=f)
            rest = rest[0], value
        elif purity is Purity.NUMPY:
            return self._numpy.method(f, receiver, rest, kwargs)
        elif issubclass(owner, CONTAINERS):
            return f, *self._container_method(name, purity, receiver, rest, kwargs)
        elif purity is Purity.UNKNOWN and not self._is_repeatable(f, args, kwargs, True):
            raise UnknownError(f"it calls {name_of(f)}, which is not known to be pure")
        else:
            self._call.note_change(receiver)
            if owner is GeneratorType:
                accesses.iterated(receiver)
            purity = Purity.COMPUTES if purity is Purity.UNKNOWN else purity
            return (f, args, kwargs) if name == "__init__" else (f, *self._for(purity, f, args, kwargs))
        return f, (receiver, *rest), kwargs

    def _container_method(
        self, name: str, purity: Purity, holder: Any, args: Operands, kwargs: Keywords
    ) -> tuple[Operands, Keywords]:
        accesses, reader, count = self._accesses, self._reader, -1 if kwargs else len(args)
        is_table = isinstance(holder, dict) or type(holder).__name__ == "mappingproxy"
        if is_table and args and name in ("get", "pop", "setdefault", "__getitem__", "__contains__"):
            accesses.keyed(holder, args[0])
            if name == "__getitem__":
                accesses.plain_item(holder, args[0])
            if name[0] in "g_":
                reader.item(holder, args[0])
                return (holder, *args), kwargs
        if name == "append" and isinstance(holder, list) and count == 1:
            return accesses.append(holder, args[0]), kwargs
        if name == "__setitem__" and count == 2:
            return accesses.set_plain_item(holder, *args), kwargs
        if name == "setdefault" and args and links.read_item(holder, args[0]) is not MISSING:
            reader.item(holder, args[0])
            return (holder, *args), kwargs
        if purity is Purity.COMPUTES:
            accesses.need_numbers(args, "a set")
        if name in MUTATORS:
            holder = accesses.changed(holder, f"calls {name} on")
            args, kwargs = accesses.kept((args, kwargs), holder)
            if name.startswith(("extend", "__i")) or name.endswith("update"):
                accesses.consumed(args, in_pairs=is_table)
            reader.use((args, kwargs, holder if purity is Purity.OPERATES else None), purity)
            return (holder, *args), kwargs
        if purity is Purity.PASSES and name in ("items", "values", "keys", "copy", "__iter__", "__len__"):
            reader.use(holder if type(holder) in CONTAINERS else reader.items(holder), purity)
            return (holder, *args), kwargs
        return accesses.passed(((holder, *args), kwargs), purity)  # type: ignore[no-any-return]

    # Our own

    def _ours(self, f: Any, args: Operands, kwargs: Keywords) -> Invocation:
        accesses, tracer, name = self._accesses, self._call.tracer, getattr(f, "__name__", "")
        receiver = args[0] if args else None
        is_method = type(f) is FunctionType and look_up(type(receiver).__mro__, name) is f
        if name == "__setattr__" and len(args) == 3:
            holder, value = accesses.set_attribute(*args, by=f)
            return f, (holder, args[1], value), kwargs
        by = Purity.OURS
        if isinstance(receiver, Model) and f.__qualname__.startswith("Module."):
            by = by if name in _BY_STRUCTURE else Purity.INSPECTS
        args, kwargs = accesses.passed((args, kwargs), by)
        if isinstance(receiver, Model) and name in _FLAGS:
            self._set_flags(receiver, *_FLAGS[name], *args[1:], *kwargs.values())
        if tracer.foreign and self._call.is_skippable and not _takes_callbacks(f):
            args, kwargs = map_leaves(self._stand_ins.double_of, (args, kwargs))
        if not is_method and "numpy" in str(getattr(f, "__module__", "")):
            # The drop-in's views borrow an array's memory.
            self._numpy.pin((args, kwargs))
        if "out" in kwargs:
            args, kwargs = self._numpy.with_targets(args, kwargs, False, None)
        if is_method and (library := self._arrays.library_of(receiver)) is not None:
            return (
                self._numpy.in_place_of(
                    functools.partial(_call_method, name), f, library, tensors_in((args, kwargs)), True
                ),
                args,
                kwargs,
            )
        tracer.library, self._call.uses_tensors = OUR_API, True
        return f, args, kwargs

    def _set_flags(self, module: Model, flag: str, value: Any, mode: Any = MISSING, *_: Any) -> None:
        if type(value := value if mode is MISSING else mode) is bool:
            for layer in module.modules().values():
                self._accesses.store(self._reader.own_attributes(layer), links.read_item, flag, value, f"{{}}.{flag}")
