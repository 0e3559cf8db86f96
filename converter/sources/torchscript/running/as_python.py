"""Run the text of a TorchScript file as Python, for a torch that cannot load it any more."""

from __future__ import annotations

import ast
import collections
import enum
import functools
import io
import keyword
import pickle
import re
import types
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from unjit.converter.sources.loaded import Attributes, Loaded
from unjit.converter.sources.torchscript.running.python_ops import has_type, split_annotation, with_early_meanings

_WORDS = "|".join(keyword.kwlist)
_KEYWORD_NAMES = re.compile(rf'"(?:[^"\\\n]|\\.)*"|\.({_WORDS})\b|^  ({_WORDS}) : (.*)', re.MULTILINE)
_TYPE_ARGUMENTS = {"annotate": 0, "unchecked_cast": 0, "uninitialized": 0, "isinstance": 1}
# The only statements and expressions that TorchScript saves. With the names below, they reach nothing else in Python.
_SAVED_SYNTAX = (
    ast.Module, ast.ClassDef, ast.FunctionDef, ast.arguments, ast.arg, ast.Return, ast.Assign, ast.AnnAssign, ast.If,
    ast.For, ast.While, ast.With, ast.withitem, ast.Pass, ast.Expr, ast.Call, ast.keyword, ast.Name, ast.Attribute,
    ast.Subscript, ast.Slice, ast.Tuple, ast.List, ast.Dict, ast.Constant, ast.UnaryOp, ast.BinOp, ast.USub, ast.Add,
    ast.Sub, ast.Load, ast.Store,
)  # fmt: skip


class _ScriptObject:
    """The base of the file's classes. Its attributes are reached only through `_member`."""

    annotations: dict[str, str]
    functions: dict[str, Callable[..., Any]]
    is_module: bool

    def __enter__(self) -> Any:
        return _member(self, "__enter__")()

    def __exit__(self, *_: object) -> None:
        _member(self, "__exit__")(None, None, None)

    def __lt__(self, other: Any) -> Any:
        return _member(self, "__lt__")(other)

    def __getitem__(self, key: int | str) -> Any:
        return vars(self)[str(key)]


def _member(owner: Any, name: str) -> Any:
    if isinstance(owner, _ScriptObject):
        return vars(owner)[name] if name in vars(owner) else functools.partial(_call_method, owner, name)
    is_known = isinstance(owner, enum.Enum) and name in ("name", "value")
    if is_known or (isinstance(owner, Tensor) and name == "tolist") or _has_script_method(owner, name):
        return getattr(owner, name)
    raise AttributeError(f"a {type(owner).__name__} has no {name}")


def _store(owner: Any, name: str, value: Any) -> None:
    if not isinstance(owner, _ScriptObject):
        raise AttributeError(f"a {type(owner).__name__} has no {name}")
    vars(owner)[name] = value


def _has_script_method(owner: Any, name: str) -> bool:
    return isinstance(owner, torch.ScriptObject) and owner._has_method(name)  # type: ignore[attr-defined]


def _call_method(owner: _ScriptObject, name: str, *args: Any) -> Any:
    try:
        return type(owner).functions[name](owner, *args)
    except Exception as error:
        if type(owner).is_module:
            vars(error).setdefault("script_module", owner)
        raise


def _annotated(annotation: str, value: Any) -> Any:
    if isinstance(value, Tensor) and annotation in ("int", "float", "number"):
        return getattr(torch.ops.aten, {"int": "Int", "float": "Float", "number": "Scalar"}[annotation] + "Implicit")(
            value
        )
    return value


class _AsPython(ast.NodeTransformer):
    """Makes calls of all that has a dot in it, and text of the types."""

    def __init__(self) -> None:
        self._assigned: set[str] = set()  # a variable may be called `torch`

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if not isinstance(node, _SAVED_SYNTAX):
            raise SyntaxError(f"TorchScript saves no {type(node).__name__}")
        return super().generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns, node.decorator_list = None, []
        return self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return ast.Constant(node.value.encode("latin-1").decode()) if isinstance(node.value, str) else node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        return self.visit(ast.Assign([node.target], node.value or ast.Constant(None)))

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if isinstance(target := node.targets[0], ast.Attribute):
            return ast.Expr(
                _call_of("%store", self.visit(target.value), _attribute_name(target), self.visit(node.value))
            )
        self.generic_visit(node)
        self._assigned.update(each.id for each in ast.walk(node.targets[0]) if isinstance(each, ast.Name))
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if re.fullmatch(r"(__torch__|CONSTANTS)(\.\w+)+", name := ast.unparse(node) if _is_dotted(node) else ""):
            return _call_of("%find", ast.Constant(name))
        return _call_of("getattr", self.visit(node.value), _attribute_name(node))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = ast.unparse(node.func) if _is_dotted(node.func) else ""
        name = "" if name.partition(".")[0] in self._assigned else name
        if name in _TYPE_ARGUMENTS:
            node.args[_TYPE_ARGUMENTS[name]] = ast.Constant(ast.unparse(node.args[_TYPE_ARGUMENTS[name]]))
        elif name == "torch.device" and isinstance(node.args[0], ast.Constant):
            return _call_of("%device", node.args[0] if hasattr(node, "is_compared") else ast.Constant("cpu"))
        elif op := re.fullmatch(r"(?:torch|torch\.autograd|ops\.(\w+))\.(\w+)", name):
            for arg in node.args if op[2] in ("eq", "ne") else ():
                arg.is_compared = True  # type: ignore[attr-defined]
            node.func, node.args = (
                ast.Name("%op", ast.Load()),
                [ast.Constant(f"{op[1] or 'aten'}::{op[2]}"), *node.args],
            )
        return self.generic_visit(node)


def _is_dotted(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and _is_dotted(node.value))


def _attribute_name(node: ast.Attribute) -> ast.expr:
    return ast.Constant(node.attr.removesuffix("\u01c3"))


def _call_of(function: str, *args: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(function, ast.Load()), list(args), [])


def _without_keywords(found: re.Match[str]) -> str:
    return (
        f".{found[1]}\u01c3" if found[1] else f'  __annotations__["{found[2]}"] = {found[3]}' if found[2] else found[0]
    )


class ScriptText:
    """A TorchScript file, loaded for the CPU. It behaves as under TorchScript's plain executor."""

    def __init__(self, path: Path) -> None:
        self._defined: dict[str, Any] = {}
        self._signatures: dict[Any, list[str]] = {}
        with zipfile.ZipFile(path) as archive:
            records = {name.partition("/")[2]: name for name in archive.namelist()}
            self._code = {name: archive.read(full) for name, full in records.items() if name.startswith("code/")}
            debug = [data for name, data in self._code.items() if name.endswith(".debug_pkl")]
            is_early = "byteorder" not in records and debug and not any(b"WITH_STRING_TABLE" in data for data in debug)
            version = int(archive.read(records.get(".data/version") or records["version"]))
            self._names = self._globals(with_early_meanings(version, truncates=bool(is_early)))
            read = functools.partial(_ScriptUnpickler.read, lambda name: archive.read(records[name]), self)
            self._constants = read("constants") if "constants.pkl" in records else ()
            self._root = read("data")

    def _globals(self, op: Callable[..., Any]) -> dict[str, Any]:
        return {
            "__builtins__": {"range": range, "print": print},
            **{name: functools.partial(op, f"aten::{name.title()}") for name in ("int", "float", "bool")},
            **{name: functools.partial(op, f"aten::{name}") for name in ("str", "sorted")},
            **{name: complex(name) if "j" in name else float(name) for name in ("inf", "nan", "infj", "nanj")},
            **dict.fromkeys(("fork", "awaitable"), lambda function: function()),
            "annotate": _annotated,
            "unchecked_cast": lambda _, value: value,
            "uninitialized": lambda _: None,
            "isinstance": lambda value, types: has_type(value, f"Union[{types.removeprefix('(').removesuffix(')')}]"),
            "getattr": _member,
            "%store": _store,
            "%find": self.find,
            "%device": torch.device,
            "%op": op,
        }

    def find(self, name: str) -> Any:
        """A class, a function, a member of an enum or a constant, by its qualified name."""
        package, _, last = name.rpartition(".")
        if package == "CONSTANTS":
            return self._constants[int(last[1:])]
        if text := self._code.pop(f"code/{package.replace('.', '/')}.py", None):
            for node in ast.parse(_KEYWORD_NAMES.sub(_without_keywords, text.decode("latin-1"))).body:
                if isinstance(node, ast.ClassDef | ast.FunctionDef):
                    self._defined[f"{package}.{node.name}"] = node
        if name not in self._defined:
            return object.__new__ if last == "__new__" else self.find(package)[last]
        if isinstance(node := self._defined[name], ast.AST):
            self._defined[name] = self._class(name, node) if isinstance(node, ast.ClassDef) else self._function(node)
        return self._defined[name]

    def _function(self, node: Any) -> Callable[..., Any]:
        signature = [ast.unparse(arg.annotation) if arg.annotation else "Any" for arg in node.args.args]
        module = ast.fix_missing_locations(ast.Module([_AsPython().visit(node)], []))
        made: dict[str, Any] = {}
        exec(compile(module, "<TorchScript>", "exec", dont_inherit=True), self._names, made)
        self._signatures[made[node.name]] = signature
        return made[node.name]

    def _class(self, name: str, node: ast.ClassDef) -> Any:
        base, annotations, values = "".join(map(ast.unparse, node.bases)), {}, {}
        for line in node.body:
            if isinstance(line, ast.AnnAssign) and not line.value:
                annotations[ast.unparse(line.target)] = ast.unparse(line.annotation)
            elif isinstance(line, ast.Assign) and isinstance(line.targets[0], ast.Subscript):
                annotations[ast.literal_eval(_AsPython().visit(line.targets[0].slice))] = ast.unparse(line.value)
            elif isinstance(line, ast.Assign) and base == "Enum":
                values[ast.unparse(line.targets[0])] = ast.literal_eval(_AsPython().visit(line.value))
        make: Any = enum.Enum if base == "Enum" else collections.namedtuple
        if base == "Enum":
            made = make(node.name, values)
        elif base == "NamedTuple":
            made = make(node.name, annotations, rename=True)
            made.annotations_ = annotations
        else:
            made = type(node.name, (_ScriptObject,), {"annotations": annotations, "is_module": base == "Module"})
            self._defined[name] = made
            cast(Any, made).functions = {f.name: self._function(f) for f in node.body if isinstance(f, ast.FunctionDef)}
        made.__qualname__ = name
        return made

    def typed(self, value: Any, annotation: str) -> Any:
        """As TorchScript receives it: containers are copied, an int may be a float, and a tuple may have names."""
        name, items = split_annotation(annotation)
        if name in ("Optional", "Union"):
            fitting = [item for item in items if has_type(value, item)]
            return None if value is None and name == "Optional" else self.typed(value, (fitting or items)[0])
        if name.startswith("__torch__.") and isinstance(value, tuple):
            cls = self.find(name)
            return cls(*(self.typed(*pair) for pair in zip(value, cls.annotations_.values(), strict=True)))
        if name == "List" and isinstance(value, list | tuple):
            return [self.typed(item, items[0]) for item in value]
        if name == "Tuple" and isinstance(value, list | tuple):
            return tuple(self.typed(*pair) for pair in zip(value, items, strict=True))
        if name == "Dict" and isinstance(value, dict):
            return {self.typed(key, items[0]): self.typed(item, items[1]) for key, item in value.items()}
        if name in ("int", "float", "bool") and isinstance(value, int):
            return {"int": int, "float": float, "bool": bool}[name](value)
        if not name.startswith("__torch__.") and not has_type(value, annotation):
            raise TypeError(f"expected a value of type {annotation}, and found a {type(value).__name__}")
        return value

    def restore(self, target: _ScriptObject, state: Any) -> None:
        cls = type(target)
        if "__setstate__" in cls.functions:
            self.entry(target, "__setstate__")(state)
        else:  # a list that two attributes share must stay one
            for name, value in state.items():
                annotation = cls.annotations.get(name, "Any")
                vars(target)[name] = self.typed(value, annotation) if "__torch__." in annotation else value
        if cls.is_module and "training" in vars(target):
            vars(target)["training"] = False

    def entry(self, owner: _ScriptObject, name: str) -> Callable[..., Any]:
        annotations = self._signatures[type(owner).functions[name]][1:]
        return lambda *args: _call_method(owner, name, *map(self.typed, args, annotations), *args[len(annotations) :])

    def loaded(self) -> Loaded:
        return Loaded(self._as_module(self._root, ""), attributes=_saved_attributes)

    def _as_module(self, saved: _ScriptObject, path: str) -> nn.Module:
        module = nn.Module()
        type(saved).paths = getattr(type(saved), "paths", {}) | {id(saved): path}  # type: ignore[attr-defined]
        vars(module).update({name: self.entry(saved, name) for name in type(saved).functions}, _saved=saved)
        for name, child in vars(saved).items():
            if _is_saved_module(child):
                module._modules[name] = self._as_module(child, f"{path}.{name}" if path else name)
        return module


def _is_saved_module(value: Any) -> bool:
    return isinstance(value, _ScriptObject) and type(value).is_module


def _saved_attributes(module: Any) -> Attributes:
    fields = vars(module._saved)
    return ((name, functools.partial(fields.get, name)) for name in fields if not _is_saved_module(fields[name]))


def _sparse(layout: int, shape: Any, _: bool, *parts: Any) -> Tensor:
    if layout == 1:
        return torch.sparse_coo_tensor(parts[0], parts[1], shape, check_invariants=True)
    return torch.sparse_csr_tensor(parts[0], parts[1], parts[2], shape, check_invariants=True)


class _ScriptUnpickler(pickle._Unpickler):
    """Knows the file's own classes, and the few functions with which torch saves values."""

    dispatch = dict(pickle._Unpickler.dispatch)  # noqa: RUF012
    stack: list[Any]
    script: ScriptText
    storage: Callable[[str], torch.UntypedStorage]

    @classmethod
    def read(cls, record: Callable[[str], bytes], script: ScriptText, name: str) -> Any:
        def storage(key: str) -> torch.UntypedStorage:
            data = bytearray(record(f"{name}/{key}"))
            return (
                torch.frombuffer(data, dtype=torch.uint8).clone().untyped_storage() if data else torch.UntypedStorage()
            )

        reader = cls(io.BytesIO(record(f"{name}.pkl")))
        reader.script, reader.storage = script, functools.cache(storage)
        return reader.load()

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("__torch__.torch.classes."):
            return type(name, (types.SimpleNamespace,), {"custom": f"{module}.{name}"})
        if module.startswith("__torch__"):
            return self.script.find(f"{module}.{name}")
        if module == "torch" and name.endswith("Storage"):
            return getattr(vars(torch).get(name), "_dtype", None) or vars(torch)[name.removesuffix("Storage").lower()]
        if module == "torch" and isinstance(vars(torch).get(name), torch.qscheme):
            return vars(torch)[name]
        if module == "torch.jit._pickle":  # these tag a container with its type
            return lambda container, *_: container
        return {
            "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
            "torch._utils._rebuild_qtensor": torch._utils._rebuild_qtensor,
            "torch._utils._rebuild_sparse_tensor": _sparse,
            "torch.device": lambda _: torch.device("cpu"),
            "collections.OrderedDict": collections.OrderedDict,
            "builtins.complex": complex,
        }[f"{module}.{name}"]

    def persistent_load(self, pid: Any) -> Any:
        return torch.storage.TypedStorage(wrap_storage=self.storage(pid[2]), dtype=pid[1], _internal=True)

    def _reduce(self) -> None:
        args = self.stack.pop()
        self.stack[-1] = self.stack[-1](*args) if isinstance(args, tuple) else self.stack[-1](args)  # of an enum

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, _ScriptObject):
            self.script.restore(target, state)
        else:
            self.stack[-1] = torch.ScriptObject.__new__(torch.ScriptObject)
            self.stack[-1].__setstate__((state, target.custom))

    dispatch[pickle.REDUCE[0]], dispatch[pickle.BUILD[0]] = _reduce, _build  # type: ignore[assignment]
