"""Code that is imported on demand: lazy public names, optional packages and plugins."""

from __future__ import annotations

from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any, Callable, Generic, Mapping, Sequence, TypeVar, cast

from freezeframe.core.errors import ConfigError, did_you_mean

Entry = TypeVar("Entry")


def lazy_names(package: str, homes: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """A package's `__getattr__`, from the names in each of its modules."""

    def find(name: str) -> Any:
        for module, names in homes.items():
            if name in names:
                return getattr(import_module(f"{package}.{module}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find


def require(package: str, setting: str, install: str = "") -> None:
    """Fails early, with the fix, if `setting` needs a package that is not installed."""
    if find_spec(package) is None:
        raise ConfigError(f"{setting} needs the {package} package. Run: pip install {install or package}")


def load_plugins(group: str) -> None:
    """Imports the modules that installed packages name under that group of entry points."""
    found: Any = entry_points()
    for plugin in found.select(group=group) if hasattr(found, "select") else found.get(group, []):
        try:
            plugin.load()
        except Exception as error:
            raise ConfigError(f"The plugin {plugin.value} of {group} failed to load: {error!r}") from error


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

    def __getitem__(self, name: str) -> Entry:
        entries = self.entries(with_plugins=name not in self.entries())
        if name not in entries:
            raise ConfigError(
                f"There is no {self._noun} '{name}'. {did_you_mean(name, entries)} "
                "If it is a plugin's, install that, or import the module that registers it."
            )
        return entries[name]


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
