"""Reads a YAML file of settings, in which every value but `null` stays text.

A setting's own type then decides how to parse it, so that the language `no` does not become a boolean.
"""

from pathlib import Path
from typing import Any

import yaml

from dkd.errors import UserError
from dkd.io.lines import read_text

MAX_DEPTH = 50
"""The most levels of nesting that a file may have."""
_MAX_FILE_BYTES = 1_000_000
_MAX_VALUES = 100_000
_TAG_PREFIX = "tag:yaml.org,2002:"


def read_yaml(path: Path) -> Any:
    """Returns a YAML file's content as dictionaries, lists, texts and None. Any fault becomes a `UserError`."""
    try:
        return yaml.load(read_text(path, _MAX_FILE_BYTES) + "\n", _TextLoader)
    except RecursionError:
        raise UserError(f"{path}: it is nested more than {MAX_DEPTH} deep. Fix the YAML there.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{path}, line {mark.line + 1}" if mark else str(path)
        problem = getattr(error, "problem", error)
        raise UserError(f"{location}: {problem}. Fix the YAML there.") from None


def _text_resolvers() -> dict[Any, Any]:
    """Returns only two of the safe loader's rules for guessing a value's type: those for `null` and for `<<`."""
    tags = (f"{_TAG_PREFIX}null", f"{_TAG_PREFIX}merge")
    resolvers = {}
    for first_character, rules in yaml.SafeLoader.yaml_implicit_resolvers.items():
        resolvers[first_character] = [(tag, pattern) for tag, pattern in rules if tag in tags]
    return resolvers


def _text_constructors() -> dict[Any, Any]:
    """Returns constructors that give text even for a tag such as `!!int`. The one under None refuses other tags."""
    constructors = {}
    for tag in (None, f"{_TAG_PREFIX}null", f"{_TAG_PREFIX}seq", f"{_TAG_PREFIX}map"):
        constructors[tag] = yaml.SafeLoader.yaml_constructors[tag]
    for scalar_type in ("str", "int", "float", "bool"):
        constructors[f"{_TAG_PREFIX}{scalar_type}"] = yaml.SafeLoader.construct_yaml_str
    return constructors


class _TextLoader(yaml.SafeLoader):
    yaml_implicit_resolvers = _text_resolvers()
    yaml_constructors = _text_constructors()

    def construct_document(self, node: yaml.Node) -> Any:
        _check_tree(node)
        return super().construct_document(node)


def _check_tree(root: yaml.Node) -> None:
    """Refuses a document that is too deep, has too many values, or sets a key twice.

    An alias counts as all that it stands for, which a few lines can make larger than any memory.
    """
    stack = [(root, 1)]
    visited_count = 0
    while stack:
        node, depth = stack.pop()
        visited_count += 1
        if depth > MAX_DEPTH:
            raise _error_at(node, f"it is nested more than {MAX_DEPTH} deep")
        if visited_count + len(stack) > _MAX_VALUES:
            raise _error_at(node, f"with its aliases it has more than {_MAX_VALUES:,} values")

        if isinstance(node, yaml.MappingNode):
            _refuse_repeated_key(node)
            for key, value in node.value:
                stack += [(key, depth + 1), (value, depth + 1)]
        elif isinstance(node, yaml.SequenceNode):
            stack += [(item, depth + 1) for item in node.value]


def _refuse_repeated_key(mapping: yaml.MappingNode) -> None:
    first_nodes: dict[str, yaml.Node] = {}
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode):
            # `setdefault` returns an earlier node if one had the same text.
            first_node = first_nodes.setdefault(key.value, key)
            if first_node is not key:
                raise _error_at(key, f"{key.value} is set twice")


def _error_at(node: yaml.Node, problem: str) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
