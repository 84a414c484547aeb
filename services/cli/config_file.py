"""Reads `--config FILE`. Values stay text, so that each means just what it would on the command line."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

import yaml

from transom import TransomError


class Setting(NamedTuple):
    value: str | list[str]
    line: int


class ConfigFile:
    def __init__(self, path: Path, known: Mapping[str, Collection[str]], repeating: Collection[str]) -> None:
        """`known` has each section's options. Any of them may also stand at the top, for all who take it."""
        self.path = path
        self._known, self._repeating = known, repeating
        self._sections: dict[str | None, dict[str, Setting]] = {}
        try:
            root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
            self._read(root, None)
        except OSError as error:
            raise TransomError(f"cannot read {path}: {error.strerror}") from None
        except yaml.MarkedYAMLError as error:
            # Without the line's text, which may hold a secret.
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise TransomError(f"{path}, line {line}: this is not valid YAML: {error.problem}") from None
        except yaml.YAMLError:
            raise TransomError(f"{path} is not UTF-8 or UTF-16 text") from None

    def settings(self, section: str) -> dict[str, Setting]:
        return self._sections[None] | self.own_settings(section)

    def own_settings(self, section: str) -> dict[str, Setting]:
        return self._sections.get(section, {})

    def _read(self, node: yaml.Node | None, section: str | None) -> None:
        settings = self._sections.setdefault(section, {})
        if node is None or _is_null(node):
            return
        if not isinstance(node, yaml.MappingNode):
            raise self._fault(node, "expected lines such as `port: 8000`")
        own = [key for key, _ in node.value]
        yaml.SafeLoader("").flatten_mapping(node)
        seen = set()
        for key, value in node.value:
            name = str(key.value).removeprefix("--").replace("-", "_")
            # At the top, `context: 2` is a count of workers, and `context:` with lines under it is a section.
            is_section = (
                section is None and name in self._known and (isinstance(value, yaml.MappingNode) or _is_null(value))
            )
            if key in own:
                if (name, is_section) in seen:
                    raise self._fault(key, f"{key.value} is given twice")
                seen.add((name, is_section))
            if is_section:
                self._read(value, name)
            else:
                self._check_name(key, name, section)
                if not _is_null(value):
                    settings[name] = Setting(self._value(name, value), key.start_mark.line + 1)

    def _check_name(self, key: yaml.Node, name: str, section: str | None) -> None:
        everything = {option for options in self._known.values() for option in options}
        if name in (allowed := self._known[section] if section else everything):
            return
        if name in everything:
            raise self._fault(key, f"{key.value} is not an option of {section}")
        close = get_close_matches(name.lower(), [*allowed, *([] if section else self._known)], 1)
        hint = f"; did you mean {close[0].replace('_', '-')}?" if close else ""
        raise self._fault(key, f"there is no option {str(key.value)[:60]}{hint}")

    def _value(self, name: str, node: yaml.Node) -> str | list[str]:
        items = node.value if isinstance(node, yaml.SequenceNode) and name in self._repeating else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise self._fault(node, f"{name.replace('_', '-')} takes a plain value")
        return [item.value.strip() for item in items] if name in self._repeating else str(node.value).strip()

    def _fault(self, node: yaml.Node, problem: str) -> TransomError:
        return TransomError(f"{self.path}, line {node.start_mark.line + 1}: {problem}")


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"
