"""What code that is not rewritten may read of the objects that it is handed."""

import dataclasses
import enum
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from types import (
    BuiltinMethodType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, final

import numpy as np

from tensorrt_lite._base.tree import Model
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._tracing.guards import outside as links
from tensorrt_lite._tracing.guards.authors import is_ours, package_of
from tensorrt_lite._tracing.guards.outside import MISSING, Outside, is_array
from tensorrt_lite._tracing.guards.purity import (
    CONTAINERS,
    PLAIN_CLASSES,
    Purity,
    is_cupys,
    is_exception,
    is_immutable,
    purity_of,
    purity_of_method,
)
from tensorrt_lite._tracing.guards.reading import (
    BOUND_IN_C,
    CACHED,
    FIELDS,
    INERT,
    Lookups,
    UnknownError,
    can_change,
    is_array_class,
    is_data,
    is_method_in_c,
    look_up,
    name_of,
    owner_of,
)

_CONSTRUCTORS = frozenset({"__init__", "__post_init__", "__new__", "__init_subclass__", "__class_getitem__"})
# From Python 3.14, a class's annotations are worked out by a function that closes over the class's whole namespace.
_NEVER_CALLED = frozenset({"__del__", "__annotate__", "__annotate_func__", "__subclasshook__", "__set_name__"})
_FOR_INSPECTION = frozenset({"__repr__", "__str__", "__format__", "__replace__", "__getstate__", "__setstate__"})
_MEMORY_PROTOCOLS = ("__array_interface__", "__array_struct__", "__cuda_array_interface__", "__buffer__")
_MODES = ("training", "_is_frozen", "_frozen")


@final
class Follower(Lookups):
    def __init__(self, function: Callable[..., Any], outside: Outside) -> None:
        super().__init__(function, outside)
        # For an iterator or a random generator that the call has made, which may be about to move on.
        self.on_hidden_state: Callable[[Any], None] = lambda _: None
        # An object that is not understood has been passed on in a container, and may be in any iterator.
        self._loose: str | None = None
        # The chains of attributes of each `attrgetter`, which any function may call on what it is given.
        self.asked_for: set[tuple[str, ...]] = set()
        # The ids of other libraries' arrays, which our functions take as inputs.
        self.stood_in: Container[int] = ()
        self._used: dict[int, Purity] = {}
        self._surveyed: set[int] = set()

    def use(self, thing: Any, by: Purity = Purity.OPERATES) -> None:
        if type(thing) in INERT:
            return
        waiting, seen = [thing], {}
        for x in waiting:
            if type(x) in INERT or id(x) in seen or self._used.get(id(x)) is by:
                continue
            seen[id(x)] = x
            if id(x) in self.stood_in and by in (Purity.OURS, Purity.PASSES):
                self._loose = self._loose or ("it uses another library's array" if by is Purity.PASSES else None)
                continue
            try:
                waiting += self._parts(x, by)
                waiting += [
                    self.along(x, names) for names in self.asked_for if self.outside.get(x) or by is Purity.OPERATES
                ]
            except UnknownError as error:
                if by is not Purity.PASSES or x is thing:
                    raise
                self._loose = str(error)
        # What the call has made may change, and so may what holds it.
        if not self._loose and all(map(self.outside.get, seen.values())):
            self._used.update(dict.fromkeys(seen, by))

    def along(self, holder: Any, names: tuple[str, ...]) -> Any:
        """The end of a chain of attributes, as far as they are simply stored."""
        for place, name in enumerate(names):
            self.attribute(holder, name)
            holder = inspect.getattr_static(holder, name, None)
            if hasattr(type(holder), "__get__") and place + 1 < len(names):
                raise UnknownError(f"it reads {'.'.join(names)} with attrgetter")
        return None if hasattr(type(holder), "__get__") else holder

    def note_store(self) -> None:
        self._used.clear()
        self._surveyed.clear()

    def _parts(self, thing: Any, by: Purity) -> list[Any]:
        kind = type(thing)
        if issubclass(kind, Tensor) or is_immutable(thing) or issubclass(kind, ModuleType):
            return []
        if kind in CONTAINERS:
            self.outside.tells_apart |= by is Purity.INSPECTS
            return self.items(thing)
        if kind is slice:
            return [self.outside.read(thing, links.read_attribute, x, f"{{}}.{x}") for x in ("start", "stop", "step")]
        if is_array(thing):
            if not is_array_class(kind) or (thing.dtype.hasobject and self.outside.get(thing)):
                self._refuse(thing)
            if self.knows_all and self.outside.get(thing):
                self.outside.read(thing, links.read_contents, None, "{}")
            return list(thing.flat) if thing.dtype == object else []
        if kind in (MethodType, functools.partial):
            f, args, keywords = self.taken_apart(thing)
            return [f] if kind is MethodType and self.is_readable(f) else [f, *args, keywords]
        if is_method_in_c(thing):
            if purity_of_method(owner_of(thing), thing.__name__) is Purity.UNKNOWN:
                raise UnknownError(f"it calls {name_of(thing)}")
            return self._parts_of_receiver(self.receiver_of(thing)) if kind in BOUND_IN_C else []
        if inspect.isroutine(thing) and kind in (FunctionType, BuiltinMethodType):
            return self._of_function(thing)
        if issubclass(kind, type):
            return self._of_constructor(thing)
        if (
            kind.__module__.partition(".")[0] in ("numpy", "cupy")
            and callable(thing)
            and purity_of(thing) is Purity.NUMPY
        ):
            return []
        return self._of_object(thing, by)

    def _parts_of_receiver(self, receiver: Any) -> list[Any]:
        if issubclass(type(receiver), Iterator) and self.outside.get(receiver):
            self._refuse(receiver)
        return [receiver]

    def receiver_of(self, method: Any) -> Any:
        return self.outside.read(method, links.read_attribute, "__self__", "{}.__self__")

    def taken_apart(self, f: Any) -> tuple[Any, list[Any], dict[str, Any]]:
        """The function of a bound method or a partial, and the arguments that it supplies."""
        read = self.outside.read
        if type(f) is MethodType:
            return read(f, links.read_attribute, "__func__", "{}"), [self.receiver_of(f)], {}
        function, args, keywords = (read(f, links.read_attribute, x, f"{{}}.{x}") for x in ("func", "args", "keywords"))
        self.items(args), self.items(keywords)
        return function, list(args), keywords

    def _of_function(self, f: Any) -> list[Any]:
        if self.is_readable(f) and not is_cupys(f):
            self.enter(f)
            return []
        if purity_of(f) in (Purity.UNKNOWN, Purity.UNTRACEABLE):
            raise UnknownError(f"it calls {name_of(f)}")
        if type(f) is not FunctionType or not f.__closure__:
            return []
        if is_ours(f):
            # Nobody changes the closure of a transform.
            held = [
                self.outside.read(x, links.read_attribute, "cell_contents", "{}", guard=False)
                for x in self._captures(f)
            ]
            return [x for x in held if callable(x) and not is_method_in_c(x) and not self._is_detail_of(f, x)]
        return [
            self.outside.read(f, links.read_attribute, x, "{}") for x in ("__wrapped__", "registry") if x in vars(f)
        ]

    def _is_detail_of(self, f: FunctionType, held: Any) -> bool:
        """Whether a function of ours holds this for its own ends, and was not given it by the user."""
        if is_ours(held):
            return not (type(held) in (FunctionType, MethodType) or isinstance(held, Model) or _state_of(held))
        is_of_a_library = type(held) in (FunctionType, BuiltinMethodType, np.ufunc, type) and not self.is_readable(held)
        return "_autodiff" not in f.__code__.co_filename and (is_of_a_library or "numpy" in type(held).__module__)

    def _of_constructor(self, kind: type) -> list[Any]:
        if is_ours(kind) or not can_change(kind) or not self.has_users_code(kind):
            return []
        if self.member(kind, "__del__") is not MISSING:
            raise UnknownError(f"it makes a {kind.__name__}, which has a __del__")
        return self._special_methods(kind, _NEVER_CALLED | _FOR_INSPECTION) + self._special_methods(
            self.class_of(kind), _NEVER_CALLED | _CONSTRUCTORS | _FOR_INSPECTION
        )

    def has_users_code(self, kind: type) -> bool:
        members = (x for base in kind.__mro__ for x in vars(base).values())
        return self._users.has_class(kind) or any(map(self.is_readable, members))

    def _special_methods(self, kind: type, skipped: frozenset[str], *, and_others: bool = False) -> list[Any]:
        """What Python may call, with no mention of its name, when an instance is used."""
        found = []
        for base in self._bases(kind):
            if base in PLAIN_CLASSES or is_ours(base) or (is_exception(base) and not can_change(base)):
                continue
            if not can_change(base):
                raise UnknownError(f"it uses an instance of {name_of(base)}, whose state no guard can follow")
            if not self._may_be_patched(base):
                continue
            self.outside.read(base, links.read_class_length, None, f"the class {base.__name__}")
            for name, member in list(vars(base).items()):
                is_wanted = (
                    and_others or name in ("keys", "_missing_") or (name.startswith("__") and name.endswith("__"))
                )
                is_code = (callable(member) and not isinstance(member, type)) or hasattr(type(member), "__get__")
                if is_wanted and is_code and name not in skipped and type(member) not in FIELDS:
                    self.outside.read(base, links.read_class_field, name, f"{base.__name__}.{name}")
                    found.append(self._function_of(member))
        return found

    def _of_object(self, thing: Any, by: Purity) -> list[Any]:
        kind = type(thing)
        if kind is CACHED:
            raise UnknownError(f"it hands {name_of(thing.__wrapped__)}, which has a cache, to other code")
        if self.is_made_by_a_library(thing) and not issubclass(kind, (Model, *CONTAINERS)):
            if self._loose and by is not Purity.PASSES and issubclass(kind, Iterable):
                raise UnknownError(self._loose)
            if not is_ours(thing):
                self.on_hidden_state(thing)
            return [getattr(thing, name) for name in _state_of(thing)]
        if issubclass(kind, Model):
            return self._of_module_of_ours(thing, by)
        # Another object may take the place of one with no weak references, and here its identity may matter.
        self.outside.tells_apart |= not kind.__weakrefoffset__ or by is Purity.INSPECTS
        if any(inspect.getattr_static(thing, name, None) is not None for name in _MEMORY_PROTOCOLS):
            self._refuse(thing)
        parts = self.items(thing) if issubclass(kind, CONTAINERS) else []
        if is_exception(kind):
            parts.append(self.outside.read(thing, links.read_field, "args", "{}.args"))
        if issubclass(kind, defaultdict):
            parts.append(self.outside.read(thing, links.read_field, "default_factory", "{}.default_factory"))
        if ours := next(filter(is_ours, kind.__mro__), None):
            if purity_of(ours) is not Purity.OURS or "_autodiff" in ours.__module__:
                self._refuse(thing)
            parts += self._named(thing, _state_of(thing))
        is_of_collections = any(
            package_of(base.__module__) == "collections" and can_change(base) for base in kind.__mro__
        )
        is_inspected = by in (Purity.INSPECTS, Purity.NUMPY) and not isinstance(thing, enum.Enum)
        skipped = _NEVER_CALLED | _CONSTRUCTORS if not is_inspected else _NEVER_CALLED
        try:
            methods = self._special_methods(self.class_of(thing), skipped, and_others=is_inspected or bool(ours))
        except UnknownError:
            self._refuse(thing)
        # A dataclass's own `repr` is wrapped, and of no use to other code.
        parts += [
            f
            for f in methods
            if is_inspected or self.is_readable(f) or getattr(f, "__name__", "") not in _FOR_INSPECTION
        ]
        if any(type(f) is FunctionType and not self.is_readable(f) and purity_of(f) is Purity.UNKNOWN for f in parts):
            self._refuse(thing)
        is_record = dataclasses.is_dataclass(kind) and by is Purity.OURS and not ours
        return parts + (self.attributes(thing) if (is_inspected and not ours) or is_record or is_of_collections else [])

    def _named(self, holder: Any, names: Iterable[str]) -> list[Any]:
        own = self.own_attributes(holder) if names else MISSING
        found = [self.outside.read(own, links.read_item, name, f"{{}}.{name}") for name in names]
        return [x for x in found if x is not MISSING]

    def attributes(self, holder: Any, test: Any = None) -> list[Any]:
        slots = [x for kind in type(holder).__mro__ if can_change(kind) for x in vars(kind).values()]
        names = [x.__name__ for x in slots if type(x) is MemberDescriptorType]
        found = [self.outside.read(holder, links.read_field, name, f"{{}}.{name}") for name in names]
        own = self.own_attributes(holder)
        return [x for x in found if x is not MISSING] + ([] if own is MISSING else self.items(own, "{}.%s", test))

    # Modules

    def _of_module_of_ours(self, module: Model, by: Purity) -> list[Any]:
        """Transforms and optimizers find a module's parts without naming them, and our layers read their settings."""
        kind, own = self.class_of(module), self.own_attributes(module)
        self.attribute(module, "forward")
        parts = [own.get("forward", look_up(kind.__mro__, "forward"))]
        parts += self._special_methods(kind, _NEVER_CALLED | _CONSTRUCTORS | _FOR_INSPECTION)
        ours = [base for base in kind.__mro__ if is_ours(base)]
        names = {name for base in kind.__mro__ if base not in ours for name in vars(base) if name[:2] != "__"}
        overridden = sorted(name for name in names if callable(look_up(ours, name)))
        parts += [self._function_of(self.member(kind, name)) for name in overridden]
        if by is Purity.INSPECTS or Model not in ours[0].__bases__:
            self.outside.read(own, links.read_keys, None, "the attributes of {}")
            return parts + self._named(module, [name for name in own if name not in module._bookkeeping])
        return parts + self._survey(module)

    def _survey(self, module: Model) -> list[Any]:
        """Guard where its variables are, and no more. Returns the modules within."""
        if id(module) in self._surveyed:
            return []
        self._surveyed.add(id(module))
        own = self.own_attributes(module)
        self._named(module, _MODES)
        self.outside.read(own, links.read_keys, None, "the attributes of {}")
        waiting, modules = [], []
        for name in [name for name in own if name not in (*_MODES, *module._bookkeeping)]:
            test = is_data if is_data(own[name]) else None
            found = self.outside.read(own, links.read_item, name, f"{{}}.{name}", test=test)
            waiting += [] if test else [found]
        if module._reads_from_outside():
            self.outside.read(module, _read_from_outside, None, "a layer that the code of {} names")
        seen = set()
        for thing in waiting:
            if id(thing) in seen or is_data(thing) or isinstance(thing, Tensor):
                continue
            seen.add(id(thing))
            if isinstance(thing, Model):
                modules.append(thing)
            elif type(thing) in (MethodType, functools.partial):
                f, args, keywords = self.taken_apart(thing)
                waiting += [f, *args, keywords]
            elif type(thing) is FunctionType:
                cells = self._captures(thing)
                held = [(cell, links.read_attribute(cell, "cell_contents")) for cell in cells]
                waiting += [
                    self.outside.read(c, links.read_attribute, "cell_contents", "{}") for c, x in held if not is_data(x)
                ]
            elif issubclass(type(thing), CONTAINERS):
                waiting += self.items(thing, test=is_data)
            elif not isinstance(thing, type | ModuleType) and module._looks_into(type(thing)):
                if is_data(self.own_attributes(thing)):
                    self.outside.read(thing, links.read_attribute, "__dict__", "{}", test=is_data)
                else:
                    waiting += self.attributes(thing, is_data)
        return modules


def _read_from_outside(module: Model, _: None) -> tuple[int, ...]:
    return module._reads_from_outside()


def _state_of(thing: Any) -> tuple[str, ...]:
    """The attributes that an object of ours depends on, besides its variables."""
    return look_up(type(thing).__mro__, "_python_state") if "_python_state" in dir(type(thing)) else ()
