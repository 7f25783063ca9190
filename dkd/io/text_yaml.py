"""Reads a YAML file of settings, in which every value but `null` stays text."""

from pathlib import Path
from typing import Any

import yaml

from dkd.errors import UserError
from dkd.io.lines import read_text

LARGEST_FILE, DEEPEST, MOST_VALUES = 1_000_000, 50, 100_000
_TAG = "tag:yaml.org,2002:"


class _TextLoader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag in (f"{_TAG}null", f"{_TAG}merge")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    yaml_constructors = {
        tag: yaml.SafeLoader.yaml_constructors[tag] for tag in (None, f"{_TAG}null", f"{_TAG}seq", f"{_TAG}map")
    } | {f"{_TAG}{kind}": yaml.SafeLoader.construct_yaml_str for kind in ("str", "int", "float", "bool")}

    def construct_document(self, node: yaml.Node) -> Any:
        """An alias counts as all that it stands for, which a few lines can make larger than any memory."""
        waiting, values = [(node, 1)], 0
        while waiting:
            (one, depth), values = waiting.pop(), values + 1
            if depth > DEEPEST:
                raise _fault(f"it is nested more than {DEEPEST} deep", one)
            if values + len(waiting) > MOST_VALUES:
                raise _fault(f"with its aliases it has more than {MOST_VALUES:,} values", one)
            if isinstance(one, yaml.MappingNode):
                _refuse_repeated_key(one)
                waiting += [(child, depth + 1) for pair in one.value for child in pair]
            elif isinstance(one, yaml.SequenceNode):
                waiting += [(child, depth + 1) for child in one.value]
        return super().construct_document(node)


def _refuse_repeated_key(mapping: yaml.MappingNode) -> None:
    seen: dict[str, yaml.Node] = {}
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode) and seen.setdefault(key.value, key) is not key:
            raise _fault(f"{key.value} is set twice", key)


def _fault(problem: str, node: yaml.Node) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def read_yaml(path: Path) -> Any:
    try:
        return yaml.load(read_text(path, LARGEST_FILE) + "\n", _TextLoader)
    except RecursionError:
        raise UserError(f"{path}: it is nested more than {DEEPEST} deep. Fix the YAML there.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        raise UserError(f"{path}{place}: {getattr(error, 'problem', error)}. Fix the YAML there.") from None
