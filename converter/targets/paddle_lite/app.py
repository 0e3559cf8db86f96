"""The C++ that calls a model in Paddle-Lite."""

from collections.abc import Iterator, Sequence

from unjit.converter.targets.app import Lines, Raw


def _body(inputs: Sequence[Raw], outputs: Sequence[Raw]) -> Iterator[str]:
    yield "paddle::lite_api::MobileConfig config;"
    yield 'config.set_model_from_file("model.nb");'
    yield "auto predictor = paddle::lite_api::CreatePaddlePredictor(config);"
    for at, raw in enumerate(inputs):
        yield f"predictor->GetInput({at})->Resize({{{raw.sizes}}});"
        yield f"std::copy(input{at}.begin(), input{at}.end(), predictor->GetInput({at})->mutable_data<float>());"
    yield "predictor->Run();"
    yield from (raw.comparing(f"predictor->GetOutput({at})->data<float>()") for at, raw in enumerate(outputs))


LINES = Lines(["algorithm", "paddle_api.h"], _body)
