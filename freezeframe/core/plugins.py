"""Code that is imported on demand: lazy public names, optional packages and plugins."""

from __future__ import annotations

import sys
import traceback
from importlib import import_module, invalidate_caches
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Callable, Generic, Iterable, Mapping, Sequence, TypeVar, cast

from freezeframe.core.errors import ConfigError, did_you_mean
from freezeframe.core.paths import expand

Entry = TypeVar("Entry")
HOW_TO_REGISTER = "If it is your own, pass --import FILE.py, or install its plugin."
_EXTRAS_FOR_CURRENT_PYTHON = ("mteb", "ocr", "openvino", "speech", "timeline")  # On an older one, they are empty.


def lazy_names(package: str, homes: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """A package's `__getattr__`, from the names in each of its modules."""

    def find(name: str) -> Any:
        for module, names in homes.items():
            if name in names:
                return getattr(import_module(f"{package}.{module}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find


def require(package: str, setting: str, install: str = "", extra: str = "") -> None:
    """Fails early, with the fix, if `setting` needs a package that is not installed.

    The fix is to install the project's `extra`, or the distributions in `install`, or else the package by its name.
    """
    if find_spec(package) is not None:
        return
    fix = (
        f'In freezeframe\'s checkout, run: pip install ".[{extra}]"'
        if extra
        else f"Run: pip install {install or package}"
    )
    python = " and Python 3.10 or later" if extra in _EXTRAS_FOR_CURRENT_PYTHON and sys.version_info < (3, 10) else ""
    raise ConfigError(f"{setting} needs the {package} package{python}. {fix}")


def load_plugins(group: str) -> None:
    """Imports the modules that installed packages name under that group of entry points."""
    found: Any = entry_points()
    for plugin in found.select(group=group) if hasattr(found, "select") else found.get(group, []):
        try:
            plugin.load()
        except Exception as error:
            raise ConfigError(f"The plugin {plugin.value} of {group} failed to load: {error!r}") from error


def import_code(names: Iterable[str]) -> list[str]:
    """Imports users' files and modules, each once in a process. Returns their names, with the files' made absolute."""
    absolute = [str(expand(name).absolute()) if name.endswith(".py") else name for name in names]
    for name in absolute:
        module = _make_importable(Path(name)) if name.endswith(".py") else name
        try:
            import_module(module)
        except (Exception, SystemExit) as error:
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
            where = f"{name}, line {lines[0]}" if lines else name
            hint = "" if lines or name.endswith(".py") else ". Give an installed module, or a file that ends in .py"
            raise ConfigError(f"Cannot import {where}: {type(error).__name__}: {error}{hint}") from error
    return absolute


def _make_importable(file: Path) -> str:
    """Returns its name as an ordinary module, by which a spawned process can unpickle its classes.

    Its folder goes last on the path, so that it finds the files beside it and none of them hides an installed module.
    """
    if not file.is_file():
        raise ConfigError(f"There is no file {file} to import. If it has moved, pass --import with its new path.")
    if "." in file.stem:
        raise ConfigError(f"Cannot import {file}, since a module's name has no dots. Rename it.")
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    invalidate_caches()
    spec = find_spec(file.stem)
    found = spec and spec.origin
    if not (found and Path(found).resolve() == file.resolve()):
        raise ConfigError(f"Cannot import {file}, since another module is called {file.stem} ({found}). Rename it.")
    return file.stem


def import_name(code: type) -> str | None:
    """What `--import` takes for the module that defines a user's class. It tells nothing of their folders."""
    module = sys.modules.get(code.__module__)
    if module is None or code.__module__.startswith(("freezeframe.", "__main__")):
        return None
    file = getattr(module, "__file__", None)
    return Path(file).name if file and not module.__package__ else module.__name__


class Registry(Generic[Entry]):
    """Things that a config names: the built-in ones, those that a program registers, and those of installed plugins."""

    def __init__(self, noun: str, entry_point_group: str, built_in_modules: Sequence[str] = ()) -> None:
        self._noun = noun
        self._group = entry_point_group
        self._built_in_modules = built_in_modules
        self._entries: dict[str, Entry] = {}

    def register(self, name: str, entry: Any, base: type) -> Any:
        """Returns `entry`, a subclass of `base`, so that a decorator can end with this."""
        if not (isinstance(entry, type) and issubclass(entry, base)):
            raise ConfigError(f"The {self._noun} '{name}' must be a subclass of {base.__name__}.")
        self._entries[name] = cast(Entry, entry)
        return entry

    def entries(self, with_plugins: bool = False) -> dict[str, Entry]:
        for module in self._built_in_modules:
            import_module(module)
        if with_plugins:
            load_plugins(self._group)
        return self._entries

    def find(self, name: str, defined_in: str | None = None) -> Entry:
        """`defined_in` is the `import_name` that a saved model records. It is only ever shown."""
        entries = self.entries(with_plugins=name not in self.entries())
        if name not in entries:
            fix = f"{did_you_mean(name, entries)} {HOW_TO_REGISTER}"
            if defined_in:
                fix = f"A model imports no code by itself. Pass --import {defined_in}, or in Python import it first."
            raise ConfigError(f"There is no {self._noun} '{name}'. {fix}")
        return entries[name]

    __getitem__ = find


def require_name(name: object, decorator: str) -> None:
    if not isinstance(name, str):
        raise ConfigError(f'{decorator} takes a name: write @{decorator}("my_name").')


def validate_options(config_type: Any, options: Mapping[str, Any] | None, owner: str) -> Any:
    """A plugin's options as an instance of its `Settings` class. `owner` names the plugin in errors."""
    from pydantic import ValidationError  # Importing the package itself must stay instant.

    if not hasattr(config_type, "model_validate"):
        raise ConfigError(f"The config_type of '{owner}' must be a subclass of Settings.")
    try:
        return config_type.model_validate(dict(options or {}))
    except ValidationError as error:
        finding = error.errors()[0]
    if finding["type"] == "unknown_key":
        key, known = finding["ctx"]["key"], finding["ctx"]["known"]
        raise ConfigError(f"{owner} has no setting '{key}'. {did_you_mean(key, known) if known else 'It has none.'}")
    raise ConfigError(f"{'.'.join([owner, *map(str, finding['loc'])])}: {finding['msg']}")
