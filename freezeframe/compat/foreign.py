"""Reading another tool's settings so that none is passed over in silence."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

from freezeframe.core.errors import ConfigError, did_you_mean


class Foreign:
    """A section of nested settings that remembers which were read, and collects remarks on them."""

    def __init__(self, values: Any, name: str = "", notes: list[str] | None = None) -> None:
        if not isinstance(values, Mapping):
            raise ConfigError(f"{name} must be a section of settings, not {values!r:.80}.")
        self.values, self.name = values, name
        self.notes = [] if notes is None else notes
        self._read: dict[str, list[Foreign]] = {}

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def _full(self, key: str) -> str:
        return f"{self.name}.{key}" if self.name else key

    def get(self, key: str, default: Any = None) -> Any:
        self._read.setdefault(key, [])
        return default if self.values.get(key) is None else self.values[key]

    def choose(self, key: str, meanings: Mapping[str, Any], default: str) -> Any:
        value = str(self.get(key, default))
        if value not in meanings:
            raise ConfigError(
                f"{self._full(key)} is '{value}', which is not supported. {did_you_mean(value, meanings)}"
            )
        return meanings[value]

    def sections(self, key: str) -> list[Foreign]:
        """The section at `key`, or each of a list of them."""
        if not self._read.get(key):
            value, name = self.get(key, {}), self._full(key)
            named = {f"{name}[{n}]": one for n, one in enumerate(value)} if isinstance(value, list) else {name: value}
            self._read[key] = [Foreign(one, name, self.notes) for name, one in (named or {name: {}}).items()]
        return self._read[key]

    def section(self, key: str) -> Foreign:
        return self.sections(key)[0]

    def note(self, key: str, remark: str) -> None:
        """Says how `key` is treated, if it is there."""
        if key in self.values:
            self.get(key)
            self.notes.append(f"{self._full(key)}: {remark}")

    def unread(self) -> Iterator[str]:
        for key in self.values:
            if key not in self._read:
                yield self._full(key)
            for section in self._read.get(key, []):
                yield from section.unread()
