"""report.html and `inspect --html`, as a real browser shows them."""

import shutil
from collections import OrderedDict

import pytest
import torch
from playwright.sync_api import sync_playwright
from torch import nn

import unjit
from samples import residual_cnn
from unjit.converter.emitter.weights import codec

NASTY = "<img src=x onerror=alert(1)><script>alert(2)<&script>{{ 7*7 }}"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def shown(browser):
    """Open a file. It must ask for nothing else, and run nothing."""
    page, events, opened = browser.new_page(), [], []
    page.on("request", lambda request: events.append(request.url))
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: events.append(message.text))  # which tells of anything that was blocked

    def show(path):
        opened.append(path.as_uri())
        page.goto(path.as_uri())
        return page

    yield show
    page.close()
    assert events == opened


def cells(page, name):
    return (
        page.locator("#modules .row", has=page.get_by_text(name, exact=True)).first.locator("> *").all_text_contents()
    )


def lengths(page, title):
    bars = page.locator(f"h2:text-is('{title}') + p + .plot .bar")
    return [bar.bounding_box()["width"] for bar in bars.all()]


def test_inspect_shows_the_tree_the_times_and_the_blockers(saved, cli, shown, tmp_path):
    class Picky(residual_cnn.ResidualCNN):
        def forward(self, image):
            return super().forward(image.transpose(2, 3).transpose(2, 3)).unique()

    path = saved(Picky(), torch.rand(1, 3, 8, 8))
    assert cli("inspect", path, "--input", "2x3x8x8", "--to", "ncnn", "--to", "onnx", "--html", "a/b.html").status == 0
    page = shown(tmp_path / "a" / "b.html")
    assert cells(page, "head") == ["head", "Linear", "2x10", "170", "640"]
    assert "aten::_unique2" in page.locator("#targets tr", has_text="blocked").inner_text()
    assert "onnx" in page.locator("#targets tr", has_text="nothing blocks it").inner_text()
    assert "transpose" in page.locator("#passes").inner_text()
    times = lengths(page, "Time by layer")
    assert times == sorted(times, reverse=True)
    assert times[0] > times[-1] > 0
    inner = page.locator("#modules details details .row").nth(1)
    assert inner.is_visible()
    page.locator("#modules details details summary").first.click()
    assert not inner.is_visible()
    assert page.get_by_text("head", exact=True).last.is_visible()


def test_a_folders_page_follows_its_targets(saved, shown, tmp_path):
    calls = [(x,) for x in torch.rand(8, 1, 3, 16, 16)]
    folder = unjit.convert(saved(residual_cnn.traced()), tmp_path / "out", examples=calls, to=["onnx"]).folder
    page = shown(folder / "report.html")
    assert "bit for bit" in page.locator("dl").inner_text()
    assert cells(page, "(model)")[2] == "1x10"
    name, verdict, size, time, source_time, _ = page.locator("#targets tr").nth(1).locator("td").all_inner_texts()
    assert (name, verdict) == ("onnx, fp32", "verified")
    assert float(size.removesuffix(" kB")) == round((folder / "model.onnx").stat().st_size / 1000, 1)
    assert time.endswith(" ms")
    assert source_time.endswith(" ms")
    unjit.export(folder, to=["litert"], examples=calls, precision="int8")
    page = shown(folder / "report.html")
    assert page.locator("#targets .good").count() == 2
    assert lengths(page, "Error by layer in litert")
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 380


def test_a_result_that_differs_shows_the_error_by_layer(converted, shown, monkeypatch):
    encode = codec.Weights._encode
    monkeypatch.setattr(codec.Weights, "_encode", lambda self, x, name: encode(self, x + (name == "1.bias"), name))
    with pytest.raises(unjit.MismatchError) as caught:
        converted(nn.Sequential(*(nn.Linear(2, 2) for _ in range(3))), torch.rand(2))
    page = shown(caught.value.conversion.folder / "report.html")
    assert "differs from the source" in page.locator("dl").inner_text()
    assert lengths(page, "Error by layer")[0] < lengths(page, "Error by layer")[1]


def test_a_models_names_stay_text(saved, shown, tmp_path):
    path = saved(nn.Sequential(OrderedDict({NASTY: nn.Linear(2, 2)})), torch.rand(2)).rename(tmp_path / f"{NASTY}.pt")
    unjit.convert(path, tmp_path / "out")
    unjit.inspect(path, html=tmp_path / "page.html")
    for file in ("out/report.html", "page.html"):
        page = shown(tmp_path / file)
        assert page.locator("h1").inner_text() == f"{NASTY}.pt"
        assert cells(page, NASTY)[:2] == [NASTY, "Linear"]
        assert page.locator("img, script").count() == 0


def test_only_an_earlier_page_is_replaced(saved, cli, tmp_path):
    before = (path := saved(nn.Linear(2, 2), torch.rand(2))).read_bytes()
    assert [cli("inspect", path, "--html", file).status for file in ("a.html", "a.html", path, ".")] == [0, 0, 2, 2]
    assert path.read_bytes() == before
