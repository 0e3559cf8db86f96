"""The types and shapes of a node's outputs."""

from __future__ import annotations

from onnx import NodeProto, TensorProto, TypeProto, checker, defs, helper, numpy_helper, shape_inference

from unjit.converter.errors import InputError
from unjit.converter.sources.onnx.symbols import broadcast
from unjit.converter.sources.onnx.terms import SMALL, Term, reshaped, tensor_type

BROADCASTING = ("Add", "Sub", "Mul", "Div", "And", "Or", "Where", "GreaterOrEqual", "LessOrEqual")


def infer(schema: defs.OpSchema, proto: NodeProto, inputs: list[Term | None], opset: int) -> list[TypeProto]:
    """The types of the node's outputs, which follow from those of the model's inputs and from its constants."""
    if proto.op_type in ("If", "Loop", "Scan", "Constant"):  # their rules know better
        _check(schema, proto)
        return [TypeProto() for _ in proto.output]
    terms = {name: term for name, term in zip(proto.input, inputs, strict=True) if term}
    node = NodeProto()
    node.CopyFrom(proto)
    for index, name in enumerate(proto.input):
        node.input[index] = name if name in terms else ""
    types = {name: term.type for name, term in terms.items()} | {"": TypeProto()}
    data = {name: _as_proto(term) for name, term in terms.items() if _may_give_a_shape(term)}
    opsets = [helper.make_opsetid("", opset)]
    try:
        try:
            found = shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=opsets)
        except shape_inference.InferenceError:
            # A branch that these sizes never take, or a form that runtimes accept and inference does not.
            types = {name: reshaped(type, None) if name else type for name, type in types.items()}
            found = shape_inference.infer_node_outputs(schema, node, types, opset_imports=opsets)
    except (shape_inference.InferenceError, checker.ValidationError) as error:
        raise _invalid(proto, error) from error
    results = [
        found[name] if name in found and Term(found[name]).element else _by_constraint(schema, inputs)
        for name in proto.output
    ]
    shapes = [term.shape for term in inputs if term and term.shape is not None]
    if proto.op_type in BROADCASTING and len(shapes) == len(inputs):
        return [reshaped(results[0], broadcast(*shapes))]
    return results


def _by_constraint(schema: defs.OpSchema, inputs: list[Term | None]) -> TypeProto:
    """Some ops of older opsets have no inference. These give booleans, or the type of their first input."""
    if list(schema.outputs[0].types) == ["tensor(bool)"]:
        return tensor_type(TensorProto.BOOL, None)
    return tensor_type(inputs[0].element, None) if inputs and inputs[0] else TypeProto()


def _check(schema: defs.OpSchema, proto: NodeProto) -> None:
    given = {attribute.name for attribute in proto.attribute}
    missing = [name for name, attribute in schema.attributes.items() if attribute.required and name not in given]
    if missing or not given or not schema.min_input <= len(proto.input) <= schema.max_input:
        raise _invalid(proto, "It lacks an input or an attribute.")


def _invalid(proto: NodeProto, cause: object) -> InputError:
    return InputError(
        f"the model is not valid ONNX, at the node {proto.name or ', '.join(proto.output)} ({proto.op_type})",
        " ".join(str(cause).split())[:400],
    )


def _may_give_a_shape(term: Term) -> bool:
    is_plain = term.element in (TensorProto.INT64, TensorProto.INT32, TensorProto.FLOAT)
    return is_plain and term.const is not None and term.const.numel() <= SMALL


def _as_proto(term: Term) -> TensorProto:
    assert term.const is not None
    return numpy_helper.from_array(term.const.numpy())
