"""From a file or a recipe's name, and `key=value` overrides, to checked settings."""

from __future__ import annotations

import difflib
import os
import re
from pathlib import Path
from typing import Any, Iterable, Mapping, Sequence, TypeVar, Union

import yaml
from pydantic import ValidationError

from freezeframe.backends.settings import IpuSettings
from freezeframe.compat.configs import is_foreign, translate
from freezeframe.config import RunConfig, dotted_keys, warn_unread
from freezeframe.core import limits
from freezeframe.core.errors import ConfigError, DataError, did_you_mean
from freezeframe.core.fingerprints import file_state
from freezeframe.core.paths import expand
from freezeframe.core.plugins import import_code
from freezeframe.core.remote.paths import user_path
from freezeframe.core.remote.urls import is_url
from freezeframe.core.text import json_values, read_text
from freezeframe.models.settings import LossSettings
from freezeframe.runs.folder import RunFolder, is_run_config, migrated
from freezeframe.runs.settings import TrainConfig

ConfigLike = Union[str, "os.PathLike[str]", Mapping[str, Any], None]
Overrides = Union[Iterable[str], Mapping[str, Any]]
Config = TypeVar("Config", bound=TrainConfig)

# A new value for one of these replaces the old one whole: one dataset's options must not pass to another.
_SPLIT_KEYS = ("train", "val", "test")
_YAML_HINTS = {
    "'\\t'": "YAML is indented with spaces, not tabs.",
    "escape": "Put a path with backslashes in single quotes, or in none.",
}


def load_config(
    config: ConfigLike = None, overrides: Overrides = (), command: str | None = None, imports: Sequence[str] = ()
) -> RunConfig:
    """Merges the defaults, what the config `extends`, the config and the overrides. Later values win.

    Overrides that `command` does not read get a warning. `imports` join those of the config, and all are imported.
    """
    if config is None or isinstance(config, Mapping):
        _check_size(config, "The config")
        values = _with_parents(dict(config or {}), Path(), ())
    else:
        path = _find(os.fspath(config), Path())
        output = str(path.parent) if is_run_config(path) else f"runs/{path.stem}"
        values = {"output": output, **_read(path, ())}
    pairs = list(parse_overrides(overrides))
    for key, value in pairs:
        _check_size(value, f"{key:.80}", key.count("."))
        _assign(values, key, value)
    typed = {key for key, _ in pairs}
    # LoRA trains no pretrained weight, so a rate that someone types with it is meant for the adapters.
    if "train.lr" in typed and "train.lr_new" not in typed and any(key.startswith("model.lora") for key in typed):
        _assign(values, "train.lr_new", None)
    # One of `imports` replaces the config's file of the same name, which may have moved.
    replaced = {Path(name).name for name in imports}
    values["imports"] = import_code([*(one for one in _imports_in(values) if Path(one).name not in replaced), *imports])
    checked = _validated(RunConfig, values)
    # `model.init` replaces a recipe's backbones, but someone who types both expects both to take effect.
    for key, _ in pairs:
        if checked.model.init and f"{key}.".startswith(("model.video.", "model.text.", "model.embed_dim.")):
            raise ConfigError(f"{key} has no effect, because the whole model comes from {checked.model.init}.")
    if command is not None:
        warn_unread(command, checked, pairs)
    return _with_columns_of_loss(checked)


def _with_columns_of_loss(config: RunConfig) -> RunConfig:
    """A table's other columns are read only where its source names them."""
    if config.loss.kind in ("softmax", "sigmoid"):  # They need none, and asking them would import torch.
        return config
    from freezeframe.models.losses import TableColumn, needs_of

    needs = needs_of(config.loss.kind, config.loss.options)
    needed = [name for name, need in needs.items() if isinstance(need, TableColumn)]
    train = [one.model_copy(update={"columns": sorted({*one.columns, *needed})}) for one in config.data.train]
    return config.model_copy(update={"data": config.data.model_copy(update={"train": train})})


def config_of_run(run: Path) -> TrainConfig:
    """The sections that say how a run's model was made. Reading them imports no code, and needs none for its loss."""
    values = _read(run / "config.yaml", ())
    config = _validated(TrainConfig, {key: values[key] for key in values.keys() & {"data", "model", "train", "ipu"}})
    return config.model_copy(update={"loss": LossSettings.model_construct(**values.get("loss", {}))})


def _validated(kind: type[Config], values: Mapping[str, Any]) -> Config:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise ConfigError("\n".join(dict.fromkeys(map(_describe_error, error.errors()[:10])))) from None


def _imports_in(values: Mapping[str, Any]) -> list[str]:
    given = values.get("imports") or []
    names = given if isinstance(given, (list, tuple)) else [given]
    if not all(isinstance(name, (str, os.PathLike)) for name in names):
        raise ConfigError("`imports` takes Python files and modules' names, such as [mine.py].")
    return list(map(os.fspath, names))


def _find(name: str, folder: Path, exclude: Path | None = None) -> Path:
    """A config's file. It skips `exclude`, so that a config may extend a recipe of its own name."""
    path = user_path(name) if is_url(name) and exclude is None else folder / expand(name)
    for candidate in (path, path / "config.yaml"):
        if file_state(candidate) and candidate.is_file() and candidate.resolve() != exclude:
            return candidate
    if name in recipes():
        return recipes()[name]
    if file_state(path) and (seeds := RunFolder(str(path)).seeds()):
        raise ConfigError(f"{name} holds a run for each of several seeds. Repeat its command, or name {seeds[0]}.")
    if os.sep in name:
        raise ConfigError(f"There is no config file or run folder at {path}.")
    raise ConfigError(f"{name} is neither a config file nor a recipe. {did_you_mean(name, recipes())}")


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    """A file's values over those of its parents. `children` are the files that extend it."""
    if path.resolve() in children:
        raise ConfigError(f"{path} extends itself, through {children[-1]}.")
    if len(children) > limits.CONFIG_DEPTH:
        raise ConfigError(f"{children[0]} extends a chain of more than {limits.CONFIG_DEPTH} configs.")
    try:
        if path.stat().st_size > limits.CONFIG_BYTES:
            raise ConfigError(f"{path} is larger than {limits.CONFIG_BYTES >> 20} MiB, so it is not a config.")
        text = read_text(path)
        values = _parse_json(text, path) if path.suffix.lower() == ".json" else _parse_yaml(text, str(path))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except DataError as error:
        raise ConfigError(str(error)) from None
    _check_size(values, str(path))
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold settings as `key: value`, such as `extends: frozen-b32`.")
    if is_foreign(values):
        return translate(values, path)
    values = migrated(values) if is_run_config(path) else values
    if "imports" in values:  # Like `extends`, they are found from the config, wherever the command runs.
        names = _imports_in(values)
        values["imports"] = [str(path.parent / expand(name)) if name.endswith(".py") else name for name in names]
    return _with_parents(values, path.parent, (*children, path.resolve()))


def _parse_json(text: str, path: Path) -> Any:
    values = json_values(text, path)
    if len(values) > 1:
        raise ConfigError(f"{path} holds {len(values)} JSON values, and a config is one.")
    return next(iter(values), None)


def _with_parents(values: dict[str, Any], folder: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    parent = values.pop("extends", None)
    if parent is None:
        return _merge({}, values)
    if not isinstance(parent, (str, os.PathLike)):
        raise ConfigError("`extends` takes one file or recipe name.")
    path = _find(os.fspath(parent), folder, exclude=children[-1] if children else None)
    return _merge(_read(path, children), values)


def _merge(base: Mapping[str, Any], changes: Mapping[str, Any], section: str = "") -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        if value is None and not section and _is_section(key):
            continue  # A heading whose lines are all commented out.
        if isinstance(value, Mapping):
            inherits = isinstance(merged.get(key), dict) and not (section == "data" and key in _SPLIT_KEYS)
            value = _merge(merged[key] if inherits else {}, value, key)
        merged[key] = value
    return merged


def _is_section(key: str) -> bool:
    field = RunConfig.model_fields.get(key)
    return field is not None and hasattr(field.default, "model_dump")


def parse_overrides(overrides: Overrides) -> Iterable[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        yield from overrides.items()
        return
    if isinstance(overrides, str):
        overrides = [overrides]
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise ConfigError(f"'{override}' is not a setting. Write key=value, such as train.epochs=3.")
        # Only lists, mappings and null are YAML, so that a path may hold `#` or `: `.
        structured = text.startswith(("[", "{")) and text.endswith(("]", "}"))
        yield key, _parse_yaml(text, key) if structured or text in ("null", "") else text


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    *sections, last = key.split(".")
    target = values
    for depth, section in enumerate(sections):
        inner = target.get(section)
        if sections[:depth] == ["data"] and section in _SPLIT_KEYS:
            if isinstance(inner, list):
                if len(inner) != 1:
                    raise ConfigError(f"{key}: data.{section} lists several datasets. Give the whole list again.")
                inner = inner[0]
            if isinstance(inner, (str, os.PathLike)):
                inner = {"path": inner}
        target[section] = dict(inner) if isinstance(inner, dict) else {}
        target = target[section]
    if value is None:
        target[last] = None
    else:
        target.update(_merge(target, {last: value}, sections[-1] if sections else ""))


def recipes() -> dict[str, Path]:
    # A wheel carries them beside this file; a checkout has them in `configs/`.
    here = Path(__file__).parent
    folder = here / "recipes" if (here / "recipes").is_dir() else here.parents[1] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _describe_error(detail: Any) -> str:
    # pydantic's location also has list indices and the union members that it tried, which users never wrote.
    location = [str(part) for part in detail["loc"] if isinstance(part, str) and part.isidentifier() and part != "str"]
    if detail["type"] == "unknown_key":
        return _describe_unknown_key(location, detail["ctx"]["key"], detail["ctx"]["known"])
    message = detail["msg"].replace("Value error, ", "").replace("Input should", "it should")
    if detail["type"] == "model_type":
        message = "it should be a section of `key: value` settings"
    given = "" if isinstance(detail["input"], dict) else f" is {detail['input']!r:.80}, but"
    if detail["type"] == "value_error" or not given:
        return f"{'.'.join(location)}{': ' if location else ''}{message.rstrip('.')}."
    return f"{'.'.join(location)}{given} {message[0].lower()}{message[1:]}."


def _describe_unknown_key(location: list[str], key: str, known: list[str]) -> str:
    full = ".".join([*location, key])
    if "." in key:
        nested = ": {".join(key.split(".")) + ": ..." + "}" * key.count(".")
        return f"Unknown setting '{full}'. In a file, nest it: `{nested}`."
    if not location:
        known = [*known, "extends"]
    defaults = RunConfig(ipu=IpuSettings()).model_dump()
    elsewhere = [name for name in dotted_keys(defaults.items()) if name.rpartition(".")[2] == key]
    # If another section has this very key, only a near-perfect match in this section is a better suggestion.
    close = difflib.get_close_matches(key, known, n=1, cutoff=0.9 if elsewhere else 0.6)
    options = [".".join([*location, name]) for name in close] or elsewhere
    hint = f"Did you mean {' or '.join(map(repr, options))}?" if options else did_you_mean(key, known)
    return f"Unknown setting '{full}'. {hint}"


class _YamlLoader(yaml.SafeLoader):
    """YAML in which every scalar stays text until the setting's own type reads it.

    Plain YAML would make `3e-5` a string, `output: 007` the number 7 and `cut: no` false. The limits are checked
    during parsing, because parsing a whole megabyte can take minutes.
    """

    yaml_implicit_resolvers = {}

    def __init__(self, text: str, origin: str) -> None:
        super().__init__(text)
        self._origin = origin
        self._count = 0
        self._sizes: dict[yaml.Node | None, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        start = self._count
        node = super().compose_node(parent, index)
        if is_alias:
            # An alias counts as a copy of its target. A target with no size yet contains the alias, and is infinite.
            self._count += self._sizes.get(node, limits.CONFIG_VALUES)
        else:
            self._count += 1
            self._sizes[node] = self._count - start
        _require_within(self._origin, self._count, self.flow_level)
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise ConfigError(f"{self._origin}, line {key.start_mark.line + 1}: '{key.value}' is set twice.")
                seen.add(key.value)
        return node


_YamlLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(~|null|Null|NULL|)$"), [*"~nN", ""])
_YamlLoader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"^<<$"), ["<"])


def _parse_yaml(text: str, origin: str) -> Any:
    try:
        return _YamlLoader(text, origin).get_single_data()
    except ConfigError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hints = [hint for symptom, hint in _YAML_HINTS.items() if symptom in str(error.problem)]
        if "\xa0" in text:
            hints.append("It has no-break spaces, as text from a web page may; retype them.")
        raise ConfigError(" ".join([f"{origin}{line}: not valid YAML ({error.problem}).", *hints])) from None
    except RecursionError:
        raise ConfigError(f"{origin} has more than {limits.CONFIG_DEPTH} levels.") from None
    except Exception as error:  # A value that does not fit its tag, such as `!!bool x`, raises nearly anything.
        raise ConfigError(f"{origin}: not valid YAML ({' '.join(str(error).split())}).") from None


def _check_size(values: Any, origin: str, depth: int = 0) -> None:
    """Refuses settings, from YAML or any other source, that are too many, too deep or circular."""
    stack = [(values, depth)]
    count = 0
    while stack:
        value, depth = stack.pop()
        count += 1
        _require_within(origin, count, depth)
        if isinstance(value, Mapping):
            value = list(value.values())
        if isinstance(value, (list, tuple)):
            stack += [(item, depth + 1) for item in value]


def _require_within(origin: str, count: int, depth: int) -> None:
    if count > limits.CONFIG_VALUES or depth > limits.CONFIG_DEPTH:
        raise ConfigError(f"{origin} has more than {limits.CONFIG_VALUES:,} values or {limits.CONFIG_DEPTH} levels.")
