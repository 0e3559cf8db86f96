"""Turn `--input`, `--example` or a trace's recorded shapes into calls that fit the model's signatures."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import torch

from unjit.converter.errors import InputError, UnsupportedError
from unjit.converter.inputs.files import examples_in, read_example
from unjit.converter.inputs.specs import TensorSpec, parse_input, specs_in
from unjit.converter.inputs.values import embedding_rows, make_tensor, with_token_range
from unjit.converter.progress import Progress, counting, silent
from unjit.converter.sources.interface import Parameter, Signature, Source
from unjit.converter.values import Call, describe, dtype_name, kind_of, map_tensors, outline, tensors
from unjit.converter.wording import counted
from unjit.passes.ir import Program

# A file, `METHOD=FILE`, the arguments of the main method, or the arguments of several methods by their names.
GivenExample: TypeAlias = str | os.PathLike[str] | tuple[Any, ...] | Mapping[str, tuple[Any, ...]]

_SUGGESTIONS = {"Tensor": "SHAPE", "List[Tensor]": "SHAPE", "int": "NUMBER", "float": "NUMBER", "bool": "BOOL"}


@dataclass
class Example:
    call: Call
    origin: str  # for messages: `the input made from --input 1x3`
    # For made-up values: the same call with floats between 0 and 1, for a model that rejects the first or gives NaN.
    tame: Call | None = None
    is_given: bool = False  # it has tensors with the user's own values
    is_made_up: bool = False  # it has tensors with random values; both flags may be true
    specs: Sequence[Any] = ()  # the arguments that `--input` described
    assumed: str = ""  # the `--input` options for this call, if unjit guessed any part of it


def given_examples(
    source: Source, inputs: Sequence[Any], examples: Sequence[GivenExample], progress: Progress = silent
) -> list[Example]:
    found = [_from_inputs(source, inputs, "--input")] if inputs else []
    for example in examples:
        if isinstance(example, Mapping):
            found += [_from_value(source, _method(source, name), args, "the example") for name, args in example.items()]
        elif isinstance(example, str | os.PathLike):
            found += _from_path(source, os.fspath(example), progress)
        else:
            found.append(_from_value(source, _method(source), example, "the example"))
    return found


def with_token_ids(source: Source, program: Program, example: Example) -> Example:
    """Spread the integers that `--input` gave no range over the embedding that they reach."""
    name = example.call.method
    if not any(spec.is_integral and not spec.span for spec in specs_in(example.specs)):
        return example
    return made_up(source.methods[name], example.specs, example.origin, embedding_rows(program.root.methods[name]))


def with_recorded(source: Source, program: Program, given: list[Example]) -> list[Example]:
    """Add a call for each method that has none and whose shapes were recorded. The main method's come first."""
    examples = list(given)
    for name, args in source.recorded_inputs.items():
        signature = source.methods.get(name)
        if signature and len(args) == len(signature.parameters) and all(name != each.call.method for each in given):
            rows = embedding_rows(program.root.methods[name])
            examples.append(made_up(signature, args, f"the input made from its recorded shapes {args}", rows))
    order = list(source.methods)
    return sorted(examples, key=lambda example: order.index(example.call.method))


def with_second_size(source: Source, examples: list[Example], inputs: Sequence[Any]) -> list[Example]:
    """Add the call that `--input2` describes. Its dtypes and ranges are the first call's, unless it names its own."""
    if not inputs:
        return examples
    main = [each for each in examples if each.call.method == _method(source).name]
    if not main:
        raise InputError(
            "--input2 gives a second input size, but there is no first one", "Give the first with --input."
        )
    second = _from_inputs(source, inputs, "--input2", main[0].call.args)
    if outline(second.call.args) != outline(main[0].call.args):
        raise InputError(
            "--input2 may differ from the first call only in the sizes of its tensors",
            f"The first has {_forms(main[0].call.args)}, and --input2 has {_forms(second.call.args)}",
        )
    return [*main, second, *examples[len(main) :]]


def _forms(args: tuple[Any, ...]) -> str:
    return ", ".join(kind_of(arg) if isinstance(arg, torch.Tensor) else describe(arg) for arg in args)


def missing_input(source: Source, command: Sequence[str], evidence: Sequence[str]) -> InputError:
    """For a main method that needs arguments, when nothing says what they are."""
    signature = _method(source)
    if all(parameter.type in _SUGGESTIONS for parameter in signature.required):
        flags = [word for parameter in signature.required for word in ("--input", _SUGGESTIONS[parameter.type])]
        advice = "Give one --input per argument, where a shape is like 1x3x224x224"
    else:
        flags, advice = ["--example", "call.pt"], "Save a tuple of arguments with torch.save, and pass it"
    lack = "does not record the shapes of its inputs" if source.declared is None else "leaves some sizes free"
    return InputError(
        f"{source.path} {lack}, and unjit found no input that it accepts",
        f"Its signature is {signature}",
        *evidence,
        f"{advice}: {shlex.join(['unjit', *command, *flags])}",
    )


def _method(source: Source, name: str | None = None) -> Signature:
    if not source.methods:
        raise InputError(f"{source.path} has no public method to run")
    if name in source.left_out:
        raise UnsupportedError.listing([(source.left_out[name], f"the method {name}")])
    if name is not None and name not in source.methods:
        raise InputError(f"{source.path} has no method {name}", f"It has: {', '.join(source.methods)}")
    return source.methods[name or next(iter(source.methods))]


def _check_count(signature: Signature, count: int, origin: str) -> None:
    least, most = len(signature.required), len(signature.parameters)
    if not least <= count <= most:
        takes = ("" if least == most else f"{least} to ") + counted(most, "argument")
        raise InputError(f"{signature.name} takes {takes}, and {origin} gives {count}", f"Its signature is {signature}")


def _from_inputs(source: Source, inputs: Sequence[Any], flag: str, like: tuple[Any, ...] = ()) -> Example:
    signature = _method(source)
    _check_count(signature, len(inputs), flag)
    recorded = dict(enumerate(map_tensors(spec_of, like) or source.recorded_inputs.get(signature.name, ())))
    args = [
        _parsed(given, parameter, recorded.get(index))
        for index, (given, parameter) in enumerate(zip(inputs, signature.parameters, strict=False))
    ]
    args = [
        as_the_model_takes(arg, source, recorded.get(index)) if isinstance(given, str | os.PathLike) else arg
        for index, (given, arg) in enumerate(zip(inputs, args, strict=True))
    ]
    flags = " ".join(f"{flag} {given if isinstance(given, str) else describe(given)}" for given in inputs)
    return replace(made_up(signature, args, f"the input made from {flags}", {}), specs=args)


def _parsed(given: Any, parameter: Parameter, recorded: Any) -> Any:
    if isinstance(given, torch.Size | os.PathLike):
        given = str(given)
    if not isinstance(given, str):
        return map_tensors(_detached, given)
    if isinstance(recorded, TensorSpec) and not recorded.shape and given.removeprefix("-").isdecimal():
        number = torch.tensor(parse_input(given, "float" if len(given) > 18 else "int"))
        if recorded.is_integral and number.to(recorded.dtype).item() != number.item():
            raise InputError(f"{parameter.name} is {dtype_name(recorded.dtype)}, which cannot hold {given}")
        return number.to(recorded.dtype)
    value = parse_input(given, parameter.type)
    if isinstance(value, TensorSpec) and isinstance(recorded, TensorSpec):
        value = value if value.names_dtype else replace(value, dtype=recorded.dtype)
        return replace(value, span=recorded.span) if recorded.span and not value.span else value
    return value


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    """Integers keep the tensor's range, since larger ids may be outside the model's embedding table."""
    spec = TensorSpec(tuple(tensor.shape), tensor.dtype)
    has_ids = spec.is_integral and tensor.numel() and not ((tensor == 0) | (tensor == 1)).all()
    return replace(spec, span=(int(tensor.min()), int(tensor.max()) + 1)) if has_ids else spec


def made_up(signature: Signature, args: Sequence[Any], origin: str, rows: Mapping[str, int]) -> Example:
    def call(adjust: Callable[[TensorSpec, str], TensorSpec]) -> Call:
        generator = torch.Generator().manual_seed(0)

        def make(value: Any, parameter: str, name: str) -> Any:
            if isinstance(value, TensorSpec):
                return make_tensor(adjust(value, parameter), generator, mask="mask" in name.lower())
            if isinstance(value, dict):
                return {key: make(item, parameter, str(key)) for key, item in value.items()}
            if isinstance(value, tuple | list):
                return type(value)(make(item, parameter, name) for item in value)
            return value

        names = [parameter.name for parameter in signature.parameters]
        return Call(signature.name, tuple(map(make, args, names, names)))

    def tame(spec: TensorSpec, _: str) -> TensorSpec:
        return spec if spec.span or spec.is_integral else replace(spec, span=(0.05, 0.95))

    bold = call(lambda spec, name: spec if "mask" in name.lower() else with_token_range(spec, rows.get(name)))
    return Example(
        bold,
        origin,
        call(tame),
        is_given=any(tensor.dim() for tensor in tensors(args)),
        is_made_up=len(list(tensors(args))) < len(list(tensors(bold.args))),
    )


def _from_path(source: Source, text: str, progress: Progress) -> list[Example]:
    method, separator, file = text.partition("=")
    names_method = separator and method.isidentifier() and not os.path.exists(text)
    signature, file = (_method(source, method), file) if names_method else (_method(source), text)
    if not os.path.isdir(file):
        return [_from_file(source, signature, file)]
    return [
        _from_file(source, signature, str(path))
        for path in counting(progress, f"Reading {file}", examples_in(Path(file)))
    ]


def _from_file(source: Source, signature: Signature, file: str) -> Example:
    example = _from_value(source, signature, read_example(Path(file)), f"the example in {file}")
    if Path(file).suffix.lower() in (".npy", ".npz"):
        recorded = dict(enumerate(source.recorded_inputs.get(signature.name, ())))
        args = (as_the_model_takes(arg, source, recorded.get(index)) for index, arg in enumerate(example.call.args))
        example.call = Call(signature.name, tuple(args))
    return example


def as_the_model_takes(array: Any, source: Source, recorded: Any) -> Any:
    """Cast a float64 array to the recorded dtype, or else to that of the weights. float64 is NumPy's default, and says
    nothing about the model.
    """
    if isinstance(array, list):
        first = recorded[0] if isinstance(recorded, list | tuple) and recorded else None
        return [as_the_model_takes(item, source, first) for item in array]
    if not isinstance(array, torch.Tensor) or array.dtype != torch.float64:
        return array
    if isinstance(recorded, TensorSpec):
        converted = array.to(recorded.dtype)
        return converted if converted.is_floating_point() or torch.equal(converted.double(), array) else array
    weights = (each.value for module in source.program().root.walk() for each in module.attributes.values())
    dtypes = {weight.dtype for weight in tensors(list(weights)) if weight.is_floating_point() and weight.dim()}
    return array.to(dtypes.pop() if len(dtypes) == 1 else torch.float32)


def _from_value(source: Source, signature: Signature, value: Any, origin: str) -> Example:
    parameters = signature.parameters
    first = parameters[0].type if parameters else ""
    if isinstance(value, dict) and not (first.startswith("Dict") and parameters[0].name not in value):
        value = _by_name(source, signature, value, origin)
    elif isinstance(value, list) and not (first.startswith("List") and len(signature.required) == 1):
        value = tuple(value)
    args = value if isinstance(value, tuple) else (value,)
    _check_count(signature, len(args), origin)
    return Example(Call(signature.name, tuple(map(_fitted, args, parameters))), origin, is_given=bool(args))


def _by_name(source: Source, signature: Signature, values: dict[Any, Any], origin: str) -> tuple[Any, ...]:
    others = {each.name for each in signature.parameters[1:]}
    if len(values) == 1 == len(signature.required) and others.isdisjoint(values):
        return tuple(values.values())
    own = source.port_names[0] if source.port_names else []
    for names in (own, [each.name for each in signature.parameters], list(map(str, range(len(values))))):
        if set(names[: len(values)]) == set(values):
            return tuple(values[name] for name in names[: len(values)])
    raise InputError(
        f"{origin} names {', '.join(map(str, values))}, which are not the first arguments of {signature.name}",
        f"Its inputs are {', '.join(own)}" if own else f"Its signature is {signature}",
    )


def _fitted(value: Any, parameter: Parameter) -> Any:
    """Formats that hold only arrays give a number as an array of one element."""
    number = {"int": int, "float": float, "bool": bool}.get(parameter.type.removeprefix("Optional[").removesuffix("]"))
    if number and isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        if number(value.item()) != value.item() and number is not float:
            raise InputError(f"{parameter.name} takes {parameter.type}, and the example gives {value.item()}")
        return number(value.item())
    return float(value) if number is float and isinstance(value, int) else map_tensors(_detached, value)


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, since saving a slice would write its whole base tensor into reference.pt."""
    return tensor.detach().cpu().clone()


def named_files(inputs: Sequence[Any], examples: Sequence[GivenExample]) -> list[Path]:
    words = [os.fspath(given) for given in (*inputs, *examples) if isinstance(given, str | os.PathLike)]
    return [Path(name) for word in words for name in (word, word.partition("=")[2]) if os.path.exists(name)]
