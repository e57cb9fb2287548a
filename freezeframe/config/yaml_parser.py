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
    """It holds the text to the limits as it reads, because reading all of a megabyte can take minutes."""

    yaml_implicit_resolvers = {}

    def __init__(self, text: str, origin: str) -> None:
        self._origin = origin
        self._count = 0
        super().__init__(text)

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._count += 1
        _require_within(self._origin, self._count, 0)
        return super().compose_node(parent, index)

    def fetch_flow_collection_start(self, kind: Any) -> None:
        _require_within(self._origin, 0, self.flow_level)
        super().fetch_flow_collection_start(kind)


_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(~|null|Null|NULL|)$"), [*"~nN", ""])
_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"^<<$"), ["<"])


def parse_yaml(text: str, origin: str) -> Any:
    try:
        loader = _Loader(text, origin)
        root = loader.get_single_node()
        if root is None:
            return None
        _inspect(root, origin)
        return loader.construct_document(root)
    except ConfigError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hints = [hint for sign, hint in _HINTS.items() if sign in str(error.problem)]
        hints += ["It has no-break spaces, as text from a web page may; retype them."] * ("\xa0" in text)
        raise ConfigError(" ".join([f"{origin}{line}: not valid YAML ({error.problem}).", *hints])) from None
    except RecursionError:
        raise ConfigError(f"{origin} has more than {limits.CONFIG_DEPTH} levels.") from None
    except Exception as error:  # A value that does not fit its tag, such as `!!bool x`, raises nearly anything.
        raise ConfigError(f"{origin}: not valid YAML ({' '.join(str(error).split())}).") from None


def require_modest(values: Any, origin: str, depth: int = 0) -> None:
    """Refuses settings from any source that are too many or too deep, as a structure that holds itself is."""
    waiting, count = [(values, depth)], 0
    while waiting:
        value, depth = waiting.pop()
        count += 1
        _require_within(origin, count, depth)
        if isinstance(value, (Mapping, list, tuple)):
            waiting += [(item, depth + 1) for item in (value.values() if isinstance(value, Mapping) else value)]


def _require_within(origin: str, count: int, depth: int) -> None:
    if count > limits.CONFIG_VALUES or depth > limits.CONFIG_DEPTH:
        raise ConfigError(f"{origin} has more than {limits.CONFIG_VALUES:,} values or {limits.CONFIG_DEPTH} levels.")


def _inspect(root: yaml.Node, origin: str) -> None:
    """Refuses a key that is given twice, and aliases that loop or multiply without bound."""
    waiting, count = [(root, 0)], 0
    while waiting:
        node, depth = waiting.pop()
        count += 1
        _require_within(origin, count, depth)
        if isinstance(node, yaml.SequenceNode):
            waiting += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if isinstance(key, yaml.ScalarNode):
                    if key.value in seen:
                        raise ConfigError(f"{origin}, line {key.start_mark.line + 1}: '{key.value}' is set twice.")
                    seen.add(key.value)
                waiting += [(key, depth + 1), (value, depth + 1)]
