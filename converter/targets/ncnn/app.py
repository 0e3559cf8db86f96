"""The C++ that calls a model in ncnn."""

from collections.abc import Iterator, Sequence

from unjit.converter.targets.app import Lines, Raw


def _body(inputs: Sequence[Raw], outputs: Sequence[Raw]) -> Iterator[str]:
    yield "ncnn::Net net;"
    yield 'if (net.load_param("model.ncnn.param") || net.load_model("model.ncnn.bin")) return 1;'
    yield "ncnn::Extractor extractor = net.create_extractor();"
    for at, raw in enumerate(inputs):
        if raw.is_image:
            *_, height, width, channels = raw.shape
            kind = {1: "GRAY", 3: "RGB", 4: "RGBA"}[channels]
            mat = f"ncnn::Mat::from_pixels(input{at}.data(), ncnn::Mat::PIXEL_{kind}, {width}, {height})"
        else:
            mat = f"ncnn::Mat({raw.length}, input{at}.data()).reshape({', '.join(map(str, raw.shape[::-1]))}).clone()"
        yield f"extractor.input({raw.name}, {mat});"
    for at, raw in enumerate(outputs):
        yield f"ncnn::Mat output{at};"
        yield f"if (extractor.extract({raw.name}, output{at})) return 1;"
        yield raw.comparing(
            f"(const float*)output{at}.reshape(output{at}.w * output{at}.h * output{at}.d * output{at}.c)"
        )


LINES = Lines(["net.h"], _body)
