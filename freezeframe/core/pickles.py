"""Reading other tools' pickles without running them."""

from __future__ import annotations

import pickle
from typing import Any, ClassVar


class Inert:
    """Stands in for any class or function that a pickle names, and swallows what is done to it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> Inert:
        return Inert()

    def _ignore(self, *args: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = _ignore


class DataUnpickler(pickle.Unpickler):
    """Builds plain data and the few names in `allowed`; everything else becomes `Inert`."""

    allowed: ClassVar[frozenset[str]] = frozenset({"collections.OrderedDict"})

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in self.allowed:
            return super().find_class(module, name)
        # A class of its own each time, because a pickle can set attributes on what it is given.
        return type("Inert", (Inert,), {})
