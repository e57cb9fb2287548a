"""YAML in which every scalar stays text until the setting's own type reads it.

Plain YAML would make `3e-5` a string, `output: 007` the number 7 and `cut: no` false.
"""

from __future__ import annotations

import re
from typing import Any, Mapping

import yaml

from freezeframe.core import limits
from freezeframe.core.errors import ConfigError

_HINTS = {
    "'\\t'": "YAML is indented with spaces, not tabs.",
    "escape": "Put a path with backslashes in single quotes, or in none.",
}


class _Loader(yaml.SafeLoader):
    """Checks the limits while it parses, because parsing a whole megabyte can take minutes."""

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


_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(~|null|Null|NULL|)$"), [*"~nN", ""])
_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"^<<$"), ["<"])


def parse_yaml(text: str, origin: str) -> Any:
    try:
        return _Loader(text, origin).get_single_data()
    except ConfigError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hints = [hint for symptom, hint in _HINTS.items() if symptom in str(error.problem)]
        if "\xa0" in text:
            hints.append("It has no-break spaces, as text from a web page may; retype them.")
        raise ConfigError(" ".join([f"{origin}{line}: not valid YAML ({error.problem}).", *hints])) from None
    except RecursionError:
        raise ConfigError(f"{origin} has more than {limits.CONFIG_DEPTH} levels.") from None
    except Exception as error:  # A value that does not fit its tag, such as `!!bool x`, raises nearly anything.
        raise ConfigError(f"{origin}: not valid YAML ({' '.join(str(error).split())}).") from None


def check_size(values: Any, origin: str, depth: int = 0) -> None:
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
