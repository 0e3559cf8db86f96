"""What goes into `weights.safetensors`, and the statements by which `load` restores what that format forgets.

A parameter or buffer is stored under its `state_dict` key. Everything else has a name that starts
with a dot, as no key does: other tensors, and the parts of what safetensors cannot hold. Strides
that are not the usual ones are in the file's metadata.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from itertools import count, pairwise
from typing import Any, cast

import torch

from unjit.converter.emitter import syntax
from unjit.converter.emitter.bodies.expressions import member, stored
from unjit.converter.emitter.namespace import Namespace, is_small, tensor_literal
from unjit.converter.emitter.weights.safetensors_file import DTYPES
from unjit.converter.runtime.stored import restore_object, restore_quantized
from unjit.passes.ir import Attribute, Module
from unjit.passes.ir.types import Instance

_MOST_SIBLINGS = 200
_COMPRESSED = {
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}


class Weights:
    def __init__(self, root: Module, namespace: Namespace) -> None:
        self.root = root
        self.namespace = namespace
        self.entries: dict[str, torch.Tensor] = {}
        self.strides: dict[str, tuple[int, ...]] = {}
        self.before: list[ast.stmt] = []  # statements to run before `load_state_dict`
        self.after: list[ast.stmt] = []
        attributes = [attribute for module in root.walk() for attribute in module.attributes.values()]
        attributes.sort(key=lambda attribute: not _is_key(attribute))
        self._owners: defaultdict[int, list[Attribute]] = defaultdict(list)
        for attribute in attributes:
            for leaf in _objects_in(attribute.value):
                self._owners[id(leaf)].append(attribute)
        self._overlapping = _overlapping([leaf for attribute in attributes for leaf in _objects_in(attribute.value)])
        self._containers: dict[int, Attribute] = {}
        self._storages: dict[int, str] = {}
        self.has_others = self.has_quantized = False
        for attribute in filter(self.holds, attributes):
            self._add(attribute)

    def holds(self, attribute: Attribute) -> bool:
        """Whether the value comes from the file. Otherwise `__init__` spells it out."""
        return _is_key(attribute) or not all(map(self._is_literal, _objects_in(attribute.value)))

    def _is_literal(self, leaf: Any) -> bool:
        is_shared = (
            any(owner.role != "constant" for owner in self._owners[id(leaf)]) and len(self._owners[id(leaf)]) > 1
        )
        return is_small(leaf) and not is_shared and id(leaf) not in self._overlapping

    def is_wide(self) -> bool:
        """Whether plain tensors are spread over so many siblings that `load_state_dict` would be slow."""
        is_plain = not (self.before or self.has_quantized)
        return is_plain and any(len(module.children) > _MOST_SIBLINGS for module in self.root.walk())

    def ties(self) -> list[ast.stmt]:
        """The statements for the root's `__init__` that tie shared parameters and containers."""
        groups = [[a for a in owners if a.role == "parameter"] for owners in self._owners.values()]
        shared: defaultdict[int, list[Attribute]] = defaultdict(list)
        for attribute in (a for module in self.root.walk() for a in module.attributes.values()):
            if isinstance(attribute.value, (list, dict, Instance)):
                shared[id(attribute.value)].append(attribute)
        groups += shared.values()
        return [self._assign("self", other, self._place("self", group[0])) for group in groups for other in group[1:]]

    def _place(self, top: str, attribute: Attribute) -> ast.expr:
        return stored(member(ast.Name(top), self.root, attribute.owner), attribute)

    def _assign(self, top: str, attribute: Attribute, value: ast.expr) -> ast.stmt:
        place = self._place(top, attribute)
        if isinstance(place, ast.Call):
            return syntax.assign_attribute(place.args[0], attribute.name, value)
        return syntax.assign(place, value)

    def _add(self, attribute: Attribute) -> None:
        value, path = attribute.value, attribute.path
        if not _is_key(attribute):
            if (first := self._containers.setdefault(id(value), attribute)) is not attribute:
                self.after.append(self._assign("model", attribute, self._place("model", first)))
                return
            numbers = count()

            def stored_leaf(leaf: Any) -> ast.expr:
                first = self._owners[id(leaf)][0]
                if first is not attribute and first.value is leaf:
                    return self._place("model", first)
                if self._is_literal(leaf):
                    return tensor_literal(leaf)
                return self._encode(leaf, f".{path}" if leaf is value else f".{path}.{next(numbers)}")

            self.after.append(self._assign("model", attribute, self.namespace.value(value, stored_leaf)))
            return
        if value is None:  # the bias of a quantized layer
            self.before.append(syntax.assign(_entry(path), syntax.literal(None)))
            return
        # Of several names, this is the one that safetensors' `save_model` keeps.
        first, *tied = sorted(filter(_is_key, self._owners[id(value)]), key=lambda owner: owner.path)
        if first is attribute:
            python = self._encode(value, path)
            if tied and all(owner.role == "parameter" for owner in (first, *tied)):
                learns = {} if value.requires_grad else {"requires_grad": syntax.literal(False)}
                python = syntax.call("nn.Parameter", python, **learns)
            if tied or not isinstance(python, ast.Subscript):
                self.before.append(ast.Assign([_entry(owner.path) for owner in (first, *tied)], python, lineno=0))

    def _encode(self, value: Any, name: str) -> ast.expr:
        """Add the entries for a tensor or a C++ object, and return the Python that makes it from them."""

        def part(key: str, tensor: torch.Tensor) -> ast.expr:
            return self._encode(tensor, f".{name.lstrip('.')}.{key}")

        literal = syntax.literal
        if isinstance(value, torch.ScriptObject):
            state, class_name = cast("tuple[Any, str]", value.__getstate__())
            numbers = count()
            python = self.namespace.value(state, lambda leaf: part(str(next(numbers)), leaf))
            return syntax.call(self.namespace.function(restore_object), python, literal(class_name))
        tensor = value.detach()
        if tensor.is_quantized:
            self._add_scales(tensor, name)
            return self._encode(tensor.int_repr().contiguous(), name)
        shape = literal(tuple(tensor.shape))
        if tensor.is_sparse:
            indices, values = part("indices", tensor._indices()), part("values", tensor._values())
            return syntax.call(
                "torch.sparse_coo_tensor", indices, values, shape, is_coalesced=literal(tensor.is_coalesced())
            )
        if tensor.layout in _COMPRESSED:
            parts = [part(key, getattr(tensor, key)()) for key in (*_COMPRESSED[tensor.layout], "values")]
            return syntax.call("torch.sparse_compressed_tensor", *parts, shape, layout=literal(tensor.layout))
        if id(value) in self._overlapping:
            storage = tensor.untyped_storage()
            whole = tensor.new_empty(0).set_(storage)
            key = self._storages.setdefault(storage.data_ptr(), f".{name.lstrip('.')}.memory")
            view = syntax.attribute(self._encode(whole, key), "as_strided")
            return syntax.call(view, shape, literal(tensor.stride()), literal(tensor.storage_offset()))
        if tensor.dtype not in DTYPES:
            if tensor.is_complex():
                return syntax.call("torch.view_as_complex", part("pairs", torch.view_as_real(tensor.resolve_conj())))
            return syntax.call(syntax.attribute(part("bytes", tensor.view(torch.uint8)), "view"), literal(tensor.dtype))
        self.entries[name] = tensor
        # Even the stride of an axis of size 1 counts where it tells the memory format.
        matters = tensor.numel() and (tensor.dim() in (4, 5) or not tensor.is_contiguous())
        if matters and tensor.stride() != torch.empty(tensor.shape, device="meta").stride():
            self.strides[name] = tensor.stride()
        self.has_others |= name.startswith(".")
        return _entry(name)

    def _add_scales(self, tensor: torch.Tensor, name: str) -> None:
        self.has_quantized = True
        self.namespace.function(restore_quantized)
        if tensor.qscheme() == torch.per_tensor_affine:
            parts = [torch.tensor(tensor.q_scale(), dtype=torch.float64), torch.tensor(tensor.q_zero_point())]
        else:
            axis = torch.tensor(tensor.q_per_channel_axis())
            parts = [tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points(), axis]
        self.entries |= {f".{name}.{key}": part for key, part in zip(("scales", "zeros", "axis"), parts, strict=False)}


def _entry(name: str) -> ast.expr:
    return syntax.subscript(ast.Name("others" if name.startswith(".") else "weights"), syntax.literal(name))


def _is_key(attribute: Attribute) -> bool:
    return attribute.role in ("parameter", "buffer")


def _objects_in(value: Any) -> Iterator[Any]:
    """The tensors and C++ objects in a stored value."""
    if isinstance(value, (torch.Tensor, torch.ScriptObject)):
        yield value
    elif isinstance(value, (Instance, dict, list, tuple)):
        fields = value.fields if isinstance(value, Instance) else value
        for item in fields.values() if isinstance(fields, dict) else fields:
            yield from _objects_in(item)


def _overlapping(objects: list[Any]) -> set[int]:
    """The ids of the tensors that share elements with another, or among their own."""
    spans: defaultdict[int, list[tuple[int, int, int]]] = defaultdict(list)
    found: set[int] = set()
    for key, tensor in {id(each): each for each in objects}.items():
        if (
            isinstance(tensor, torch.Tensor)
            and tensor.layout == torch.strided
            and tensor.numel()
            and not tensor.is_quantized
        ):
            reach = 1
            for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
                if size > 1 and stride < reach:
                    found.add(key)
                reach += stride * (size - 1)
            start = tensor.data_ptr()
            spans[tensor.untyped_storage().data_ptr()].append((start, start + reach * tensor.element_size(), key))
    for shared in spans.values():
        if any(after[0] < before[1] for before, after in pairwise(sorted(shared))):
            found.update(key for _, _, key in shared)
    return found
