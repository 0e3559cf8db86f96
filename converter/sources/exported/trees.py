"""How a program's flat inputs and outputs nest in tuples, lists and dicts."""

from __future__ import annotations

import collections
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class Nest(NamedTuple):
    """Any class with named parts, such as a dataclass or one of transformers' outputs, counts as a dict."""

    kind: str  # "leaf", "tuple", "list", "dict" or "namedtuple"
    parts: dict[Any, Nest]
    name: str = ""  # of a named tuple

    @classmethod
    def read(cls, spec: Mapping[str, Any], named_tuples: Mapping[str, Any]) -> Nest:
        kind, parts = spec["type"] or "leaf", [cls.read(part, named_tuples) for part in spec["children_spec"]]
        if kind == "collections.namedtuple" and spec["context"] in named_tuples:
            fields = named_tuples[spec["context"]]["field_names"]
            return cls("namedtuple", dict(zip(fields, parts, strict=True)), spec["context"].rpartition(".")[2])
        context = spec["context"]
        return cls.of(kind, json.loads(context) if str(context).startswith("[") else context, parts)

    @classmethod
    def of(cls, class_name: str, context: Any, parts: list[Nest]) -> Nest:
        """`context` is what torch's pytree keeps of such a class."""
        keys = context.get("dict_context") if isinstance(context, dict) else context
        if isinstance(keys, list | tuple) and keys and isinstance(keys[0], list):  # a dataclass's, and its None's
            keys = keys[0]
        if isinstance(keys, list) and len(keys) == len(parts) and all(type(key) in (str, int) for key in keys):
            return cls("dict", dict(zip(keys, parts, strict=True)))
        kind = "leaf" if class_name == "leaf" else "list" if class_name.endswith("list") else "tuple"
        return cls(kind, dict(enumerate(parts)))

    def paths(self) -> list[tuple[Any, ...]]:
        """The keys that lead to each leaf."""
        if self.kind == "leaf":
            return [()]
        return [(key, *path) for key, part in self.parts.items() for path in part.paths()]

    def flattened(self, value: Any, name: str) -> list[Any]:
        if self.kind == "leaf":
            return [value]
        items = value if isinstance(value, dict) else dict(zip(self.parts, value, strict=False))
        if len(value) != len(self.parts) or items.keys() != self.parts.keys():
            raise ValueError(f"{name} must have the items {list(self.parts)}")
        return [leaf for key, part in self.parts.items() for leaf in part.flattened(items[key], f"{name}[{key!r}]")]

    def filled(self, leaves: Iterator[Any]) -> Any:
        if self.kind == "leaf":
            return next(leaves)
        items = {key: part.filled(leaves) for key, part in self.parts.items()}
        if self.kind == "namedtuple":
            return collections.namedtuple("Named", items, rename=True)(*items.values())
        return items if self.kind == "dict" else (list if self.kind == "list" else tuple)(items.values())
