"""The C++ that calls a model in MNN."""

from collections.abc import Iterator, Sequence

from unjit.converter.targets.app import Lines, Raw


def _body(inputs: Sequence[Raw], outputs: Sequence[Raw]) -> Iterator[str]:
    given, wanted = (", ".join(raw.name for raw in raws) for raws in (inputs, outputs))
    yield "using namespace MNN::Express;"
    yield f'std::unique_ptr<Module> model(Module::load({{{given}}}, {{{wanted}}}, "model.mnn"));'
    yield "if (!model) return 1;"
    yield "auto outputs = model->onForward({"
    for at, raw in enumerate(inputs):
        yield f"    _Const(input{at}.data(), {{{raw.sizes}}}, NCHW, halide_type_of<{raw.type}>()),"
    yield "});"
    yield "if (outputs.empty()) return 1;"
    yield from (
        raw.comparing(f"_Convert(outputs[{at}], NCHW)->readMap<{raw.type}>()") for at, raw in enumerate(outputs)
    )


LINES = Lines(["MNN/expr/ExprCreator.hpp", "MNN/expr/Module.hpp"], _body)
