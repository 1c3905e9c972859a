"""Objects whose settings can be changed by assignment."""

from collections.abc import Callable
from typing import Any, ClassVar

from tensorrt_lite._base.suggest import choices
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite.errors import SettingError


class Tunable:
    """A public attribute is a property, or a setting whose check is given its name and gives what to keep."""

    _checks: ClassVar[dict[str, Callable[[str, Any], Any]]] = {}
    # The settings that pickles of the first release have under other names.
    _pickled_as: ClassVar[dict[str, str]] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({self._pickled_as.get(name, name): value for name, value in state.items()})

    @entry_point
    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._checks:
            value = self._checks[name](name, value)
        elif not name.startswith("_") and not isinstance(getattr(type(self), name, None), property):
            members = [member for kind in type(self).__mro__ for member in vars(kind).items()]
            names = [*[name for name, x in members if isinstance(x, property) and x.fset], *self._checks]
            raise SettingError(f"{type(self).__name__} has no setting {name!r}. {choices(name, names)}")
        super().__setattr__(name, value)
