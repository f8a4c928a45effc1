"""Reads a YAML file of settings."""

import re
from pathlib import Path
from typing import Any

import yaml

from tandem.system.errors import InputError
from tandem.system.text import read_text


def read_document(path: Path, example: str = "`model: qwen`") -> dict[Any, Any]:
    # A no-break space after a key comes from a web page, and YAML would take it for part of the key.
    text = re.sub(r"(?m)^([ \w.-]+:)\xa0", r"\1 ", read_text(path))
    try:
        document = yaml.load(text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not YAML: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} should hold settings as `key: value` lines, such as {example}.")
    return document


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would silently drop the first value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        """Keeps a time such as `4:00:00` as text, which YAML 1.1 would read as 14400."""
        return node.value if ":" in node.value else self.construct_yaml_int(node)


_StrictLoader.add_constructor("tag:yaml.org,2002:int", _StrictLoader.construct_integer)
