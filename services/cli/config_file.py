"""Reads `--config FILE`.

    kv-cache-size: 2GiB      # at the top, an option is for every command that takes it
    context:                 # a section is for one command, and beats the top
      max-num-tokens: 1024

The file is read as YAML nodes rather than Python values. So each value stays text, and means just what it would on
the command line, and each error can name its line.
"""

import json
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

import yaml

from transom import TransomError

_MAX_QUOTED_CHARACTERS = 60
# As a flag, each of these is one value with commas in it. In a file it may also be a list.
_WITH_COMMAS = ("pipeline_layer_partition",)
# Written out in YAML, or as JSON without quotes around it, these are mappings.
_AS_JSON = ("speculative_config",)


class Setting(NamedTuple):
    value: str | list[str]
    line: int


class ConfigFile:
    """The settings of a config file, by section. Their names are checked here, and their values by the caller."""

    def __init__(
        self, path: Path, options_by_section: Mapping[str, Collection[str]], repeatable: Collection[str]
    ) -> None:
        """`repeatable` names the options that take a list of values."""
        self.path = path
        self._options_by_section = options_by_section
        self._all_options = {name for names in options_by_section.values() for name in names}
        self._repeatable = repeatable
        # The top of the file is the section None.
        self._sections: dict[str | None, dict[str, Setting]] = {}
        try:
            root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
            self._read_section(root, None)
        except OSError as error:
            raise TransomError(f"cannot read {path}: {error.strerror}") from None
        except yaml.MarkedYAMLError as error:
            # PyYAML's own message quotes the line, which may hold a secret.
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise TransomError(f"{path}, line {line}: this is not valid YAML: {error.problem}") from None
        except yaml.YAMLError:
            raise TransomError(f"{path} is not UTF-8 or UTF-16 text") from None

    def settings(self, section: str) -> dict[str, Setting]:
        """Return all that applies to a section: the top of the file, and over it the section's own settings."""
        return self._sections[None] | self.own_settings(section)

    def own_settings(self, section: str) -> dict[str, Setting]:
        return self._sections.get(section, {})

    def _read_section(self, node: yaml.Node | None, section: str | None) -> None:
        settings = self._sections.setdefault(section, {})
        if node is None or _is_null(node):
            return
        if not isinstance(node, yaml.MappingNode):
            raise self._error_at(node, "expected lines such as `port: 8000`")

        # A merge (`<<: *other`) brings in keys that this section may override, so those do not count as duplicates.
        written_keys = [key for key, _ in node.value]
        yaml.SafeLoader("").flatten_mapping(node)
        seen = set()
        for key, value in node.value:
            name = str(key.value).removeprefix("--").replace("-", "_")
            is_section = section is None and self._opens_section(name, value)
            if key in written_keys:
                if (name, is_section) in seen:
                    raise self._error_at(key, f"{key.value} is given twice")
                seen.add((name, is_section))
            if is_section:
                self._read_section(value, name)
                continue
            self._check_name(key, name, section)
            if not _is_null(value):
                settings[name] = Setting(self._read_value(name, value), _line_of(key))

    def _opens_section(self, name: str, value: yaml.Node) -> bool:
        """Tell `context:` with lines under it, which is a section, from `context: 2`, which is a count of workers."""
        if name not in self._options_by_section:
            return False
        return isinstance(value, yaml.MappingNode) or _is_null(value)

    def _check_name(self, key: yaml.Node, name: str, section: str | None) -> None:
        allowed = self._all_options if section is None else self._options_by_section[section]
        if name in allowed:
            return
        if name in self._all_options:
            raise self._error_at(key, f"{key.value} is not an option of {section}")

        candidates = list(allowed)
        if section is None:
            candidates.extend(self._options_by_section.keys())
        problem = f"there is no option {str(key.value)[:_MAX_QUOTED_CHARACTERS]}"
        similar = get_close_matches(name.lower(), candidates, n=1)
        if similar:
            problem += f"; did you mean {_with_dashes(similar[0])}?"
        raise self._error_at(key, problem)

    def _read_value(self, name: str, node: yaml.Node) -> str | list[str]:
        if name in _AS_JSON and isinstance(node, yaml.MappingNode):
            return self._read_as_json(node)
        if name in _WITH_COMMAS and isinstance(node, yaml.SequenceNode):
            return ",".join(self._read_scalars(name, node, node.value))
        if name not in self._repeatable:
            [text] = self._read_scalars(name, node, [node])
            return text
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        return self._read_scalars(name, node, items)

    def _read_as_json(self, node: yaml.MappingNode) -> str:
        """Its keys may have dashes, as the file's others do."""
        fields = {}
        for key, value in node.value:
            name = str(key.value).replace("-", "_")
            if name in fields:
                raise self._error_at(key, f"{key.value} is given twice")
            fields[name] = yaml.SafeLoader("").construct_document(value)
        return json.dumps(fields, default=str, skipkeys=True)

    def _read_scalars(self, name: str, node: yaml.Node, items: list[yaml.Node]) -> list[str]:
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise self._error_at(node, f"{_with_dashes(name)} takes a plain value")
        return [item.value.strip() for item in items]

    def _error_at(self, node: yaml.Node, problem: str) -> TransomError:
        return TransomError(f"{self.path}, line {_line_of(node)}: {problem}")


def _line_of(node: yaml.Node) -> int:
    return node.start_mark.line + 1


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _with_dashes(name: str) -> str:
    return name.replace("_", "-")
