"""The C++ that calls a model in onnxruntime."""

from collections.abc import Iterator, Sequence

from unjit.converter.targets.app import Lines, Raw


def _body(inputs: Sequence[Raw], outputs: Sequence[Raw]) -> Iterator[str]:
    yield "Ort::Env environment;"
    yield "environment.DisableTelemetryEvents();"
    yield 'Ort::Session session(environment, ORT_TSTR("model.onnx"), Ort::SessionOptions());'
    yield "auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);"
    yield "std::vector<Ort::Value> inputs;"
    for at, raw in enumerate(inputs):
        kind = {"float32": "FLOAT", "float64": "DOUBLE"}.get(raw.dtype, raw.dtype.upper())
        yield f"std::vector<int64_t> shape{at} = {{{raw.sizes}}};"
        yield f"inputs.push_back(Ort::Value::CreateTensor(memory, input{at}.data(), {raw.length} * sizeof({raw.type}),"
        yield f"    shape{at}.data(), shape{at}.size(), ONNX_TENSOR_ELEMENT_DATA_TYPE_{kind}));"
    for side, raws in (("input", inputs), ("output", outputs)):
        yield f"std::vector<const char*> {side}_names = {{{', '.join(raw.name for raw in raws)}}};"
    yield "auto outputs = session.Run(Ort::RunOptions(), input_names.data(), inputs.data(), inputs.size(),"
    yield "    output_names.data(), output_names.size());"
    yield from (raw.comparing(f"outputs[{at}].GetTensorData<{raw.type}>()") for at, raw in enumerate(outputs))


LINES = Lines(["onnxruntime_cxx_api.h"], _body)
