"""The C++ that calls a model in LiteRT."""

from collections.abc import Iterator, Sequence

from unjit.converter.targets.app import Lines, Raw


def _body(inputs: Sequence[Raw], outputs: Sequence[Raw]) -> Iterator[str]:
    yield 'TfLiteModel* model = TfLiteModelCreateFromFile("model.tflite");'
    yield "TfLiteInterpreter* interpreter = model ? TfLiteInterpreterCreate(model, nullptr) : nullptr;"
    yield "if (!interpreter) return 1;"
    for at, raw in enumerate(inputs):
        if raw.is_free:
            yield f"int shape{at}[] = {{{raw.sizes}}};"
            yield f"TfLiteInterpreterResizeInputTensor(interpreter, {at}, shape{at}, {len(raw.shape)});"
    yield "if (TfLiteInterpreterAllocateTensors(interpreter) != kTfLiteOk) return 1;"
    for at, raw in enumerate(inputs):
        tensor = f"TfLiteInterpreterGetInputTensor(interpreter, {at})"
        yield f"TfLiteTensorCopyFromBuffer({tensor}, input{at}.data(), {raw.length} * sizeof({raw.type}));"
    yield "if (TfLiteInterpreterInvoke(interpreter) != kTfLiteOk) return 1;"
    for at, raw in enumerate(outputs):
        yield raw.comparing(f"(const {raw.type}*)TfLiteTensorData(TfLiteInterpreterGetOutputTensor(interpreter, {at}))")
    yield "TfLiteInterpreterDelete(interpreter);"
    yield "TfLiteModelDelete(model);"


LINES = Lines(["tensorflow/lite/c/c_api.h"], _body)
