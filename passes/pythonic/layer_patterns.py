"""Standard layers that run several ops, as they look in a trace: each is still a module with its own method.

The class name shows that the module is one of torch's layers. Its ops must show that nothing else ran, such as a hook.
The layer's settings are read from those ops.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TypeAlias

from unjit.passes.analysis.standard_layers import LayerCall, describe, fits, layer_class, shortened
from unjit.passes.ir import Arg, Attribute, Method, Module, Op, Value, is_literal
from unjit.passes.ir.traits import base_of
from unjit.passes.ops.record import Settings

Ops: TypeAlias = Mapping[str, list[Op]]  # by name, in order
# (settings, inputs, outputs). Inputs of None mean the method's one parameter, and outputs of None its last result.
Found: TypeAlias = tuple[Settings, list[Arg] | None, list[Value] | None]


def _response_norm(ops: Ops) -> Found:
    (pool,) = ops["avg_pool2d"] + ops["avg_pool3d"]
    size = pool.args["kernel_size"][0]
    settings = {"alpha": ops["mul"][1].args["other"], "beta": ops["pow"][0].args["exponent"]}
    return {"size": size, "k": ops["add"][0].args["other"]} | settings, None, None


def _power_pool(ops: Ops) -> Found:
    (pool,) = (op for name in list(ops) if name.startswith("avg_pool") for op in ops[name])
    settings = {name: pool.args[name] for name in ("kernel_size", "ceil_mode")}
    return {"norm_type": ops["pow"][0].args["exponent"], "stride": pool.args["stride"] or None} | settings, None, None


def _adaptive_pool(ops: Ops) -> Found:
    """An axis that is given as None keeps its size."""
    (pool,) = (op for named in ops.values() for op in named)
    sizes = tuple(None if isinstance(size, Value) else size for size in pool.args["output_size"])
    indices = {"return_indices": True} if pool.results[-1].users and len(pool.results) == 2 else {}
    return {"output_size": sizes} | indices, None, pool.results[: 1 + len(indices)]


def _cell(ops: Ops, gates: int) -> tuple[Settings, list[Arg]]:
    """The settings, the input and the hidden state."""
    linear = {op.args["weight"].name: op.args for op in ops["linear"]}
    rows, width = linear["weight_ih"]["weight"].value.shape
    settings = {"input_size": width, "hidden_size": rows // gates, "bias": linear["weight_ih"]["bias"] is not None}
    return settings, [linear["weight_ih"]["input"], linear["weight_hh"]["input"]]


def _plain_cell(gates: int) -> Callable[[Ops], Found]:
    def read(ops: Ops) -> Found:
        settings, inputs = _cell(ops, gates)
        return settings | ({"nonlinearity": "relu"} if ops["relu"] else {}), inputs[: 1 if ops["zeros"] else 2], None

    return read


def _lstm_cell(ops: Ops) -> Found:
    settings, (x, hidden) = _cell(ops, 4)
    inputs = [x] if ops["zeros"] else [x, (hidden, ops["mul"][0].args["other"])]
    return settings, inputs, [ops["mul"][-1].result, ops["add_"][-1].result]


# By class name: a pattern for the names of the ops that return tensors, and a function that reads the settings.
_PATTERNS: dict[str, tuple[str, Callable[[Ops], Found]]] = {
    r"Softsign": (r"abs add div", lambda _: ({}, None, None)),
    r"Tanhshrink": (r"tanh sub", lambda _: ({}, None, None)),
    r"Softmin": (r"neg softmax", lambda ops: ({"dim": ops["softmax"][0].args["dim"]}, None, None)),
    r"LocalResponseNorm": (
        r"mul (unsqueeze pad avg_pool2d squeeze|view pad avg_pool3d( squeeze)? view) mul add pow div",
        _response_norm,
    ),
    r"LPPool\dd": (r"pow avg_pool\dd sign abs relu mul mul pow", _power_pool),
    r"Adaptive(Avg|Max)Pool\dd": (r"adaptive_(avg|max)_pool\dd", _adaptive_pool),
    r"RNNCell": (r"(zeros )?linear linear add_ (tanh|relu)", _plain_cell(1)),
    r"GRUCell": (
        r"(zeros )?linear unsafe_chunk linear unsafe_chunk add_ sigmoid_ add_ sigmoid_ mul_ add tanh_ sub mul_ add_",
        _plain_cell(3),
    ),
    r"LSTMCell": (
        r"(zeros )?linear linear add_ unsafe_chunk sigmoid_ sigmoid_ tanh_ sigmoid_ mul mul add_ tanh mul",
        _lstm_cell,
    ),
}


def describe_method(method: Method, module: Module) -> LayerCall | None:
    """The call of the module's standard class that the whole method amounts to. Its inputs are parameters."""
    cls = layer_class(module)
    if cls is None or any(op.blocks or op.callee for op in method.body.ops):
        return None
    ops = [op for op in method.body.ops if _gives_tensors(op)]
    call = _as_one_op(ops, module) or _as_pattern(ops, method, cls.__name__)
    is_fixed = call is not None and is_literal(tuple(call.settings.values()))
    return call if call and is_fixed and fits(module, cls, call.settings) else None


def _gives_tensors(op: Op) -> bool:
    is_packing = op.kind in ("prim::Unpack", "prim::TupleConstruct")
    return not is_packing and any("Tensor" in str(result.type) for result in op.results)


def _as_one_op(ops: list[Op], module: Module) -> LayerCall | None:
    """Describe a root module that is a single layer. Its ops were not inlined, so they are tagged temporarily."""
    if module.parent is not None or not ops or ops[-1].block is None:
        return None
    every = ops[-1].block.ops
    for op in every:
        op.layer = module
    call = describe(ops[-1])
    for op in every:
        op.layer = None
    return call if call and set(ops[:-1]) <= set(call.absorbed) else None


def _as_pattern(ops: list[Op], method: Method, name: str) -> LayerCall | None:
    names = [base_of(op.kind).removeprefix("aten::") for op in ops]
    for classes, (pattern, read) in _PATTERNS.items():
        if re.fullmatch(classes, name) and re.fullmatch(pattern, " ".join(names)) and _has_own_weights(ops, method):
            named = defaultdict(list)
            for key, op in zip(names, ops, strict=True):
                named[key].append(op)
            settings, inputs, outputs = read(named)
            return LayerCall(shortened(settings), inputs or method.body.params[:1], outputs or [ops[-1].result])
    return None


def _has_own_weights(ops: list[Op], method: Method) -> bool:
    weights = [op.args["weight"] for op in ops if "weight" in op.args]
    names = {weight.name for weight in weights if isinstance(weight, Attribute) and weight.owner is method.owner}
    return not weights or names == {"weight_ih", "weight_hh"}
