"""YAML in which every scalar stays text until the setting's own type reads it.

Plain YAML would make `3e-5` a string, `output: 007` the number 7 and `cut: no` false.
"""

from __future__ import annotations

import re
from typing import Any

import yaml

from freezeframe.core.errors import ConfigError

_MAX_NODES, _MAX_DEPTH = 100_000, 32


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {}


_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(~|null|Null|NULL|)$"), [*"~nN", ""])
_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"^<<$"), ["<"])


def parse_yaml(text: str, origin: str) -> Any:
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _inspect(root, origin)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        tabs = " YAML is indented with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise ConfigError(f"{origin}{line}: not valid YAML ({error.problem}).{tabs}") from None
    except (yaml.YAMLError, ValueError) as error:
        if isinstance(error, ConfigError):
            raise
        raise ConfigError(f"{origin}: not valid YAML ({' '.join(str(error).split())}).") from None
    except RecursionError:
        raise ConfigError(f"{origin} is nested more than {_MAX_DEPTH} deep.") from None


def _inspect(root: yaml.Node, origin: str) -> None:
    """Refuses a key that is given twice, and aliases that loop or multiply without bound."""
    waiting, count = [(root, 0)], 0
    while waiting:
        node, depth = waiting.pop()
        count += 1
        if count > _MAX_NODES or depth > _MAX_DEPTH:
            raise ConfigError(f"{origin} has more than {_MAX_NODES:,} values or {_MAX_DEPTH} levels.")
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
