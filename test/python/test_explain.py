"""The diagnosis, the `lowtide` command, and the page in a real browser."""

import json
import math
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn

import lowtide
from lowtide import _cli, _native
from support import compiled, leaf, mlp

HOSTILE = '</script><img src=x onerror="document.title=1">"\\\n\x1b[2J é'


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = mlp(4, 64)

    def forward(self, x):
        logits = self.blocks(x)
        return logits.square().mean(), logits.repeat(1, 32)


@pytest.fixture
def plan():
    return lowtide.plan(Model(), [torch.empty(8192, 64)], optimizer=torch.optim.Adam, device="t4")


@pytest.fixture
def graph(plan, tmp_path):
    """With a name that must stay text wherever it goes."""
    path = tmp_path / "graph.mlir"
    plan.save_mlir(path)
    spelled = "".join(f"\\{byte:02X}" for byte in HOSTILE.encode())
    path.write_text(path.read_text().replace(".blocks.1", spelled))
    return path


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lowtide", *map(str, arguments)])
        try:
            status = _cli.main()
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run


def test_the_diagnosis_names_tensors_lines_and_remedies(plan):
    text = plan.explain()
    assert f"{__file__}:{Model.forward.__code__.co_firstlineno + 2}" in text
    assert "an output, which forward returns" in text or "the operator at the peak" in text
    assert "saved for a fused kernel in the backward of model.blocks." in text
    assert "Return only the loss" in text and "It fits in 14.56 GiB" in text


def test_an_advised_budget_saves_what_it_says(graph, command):
    found = json.loads(command("explain", graph, "--json")[1])
    advice = next(each for each in found["advice"] if each["change"].startswith("Set budget="))
    budget = advice["change"].removeprefix("Set budget=").split('"')[1]
    after = json.loads(command("explain", graph, "--json", "--budget", budget)[1])
    assert found["peak_bytes"] - after["peak_bytes"] >= advice["saves_bytes"] > 0
    assert sum(found["breakdown"].values()) == found["total_bytes"]


def test_a_budget_error_explains_itself():
    with pytest.raises(lowtide.BudgetError) as raised:
        compiled(Model(), budget="1MiB")(torch.randn(8192, 64))
    assert "f32[8192, 2048]" in str(raised.value) and "Return only the loss" in str(raised.value)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_the_command_ends_with_its_output_closed(graph):
    line = 'exec "$0" -m lowtide explain "$1" >&-'
    done = subprocess.run(["sh", "-c", line, sys.executable, graph], timeout=60, check=False)
    assert done.returncode == 0


def test_names_stay_text(graph, command):
    found = json.loads(command("explain", graph, "--json")[1])
    assert any(HOSTILE in row["module"] for row in found["modules"])
    status, text = command("explain", graph)
    assert status == 0 and "</script>" in text and "\x1b" not in text


def test_saved_graphs_reproduce_the_compile(tmp_path, command):
    compiled(mlp(4), budget="min", save_graphs=tmp_path / "graphs")(leaf(2048, 32))
    [path], [plan] = (tmp_path / "graphs").iterdir(), lowtide.plans()
    tool, flag = path.read_text().partition("\n")[0].split()[1:]
    planned = tmp_path / "planned.mlir"
    subprocess.run([_native.find(tool), path, flag, "-o", planned], check=True)
    for file in (path, planned):
        assert json.loads(command("explain", file, "--json")[1])["peak_bytes"] == plan.peak_bytes


@pytest.mark.parametrize(
    ("content", "extra", "message"),
    [
        (None, [], "No such file"),
        (b"", [], "exactly one tide.graph"),
        (b"tide.graph version 2 { tide.what }", [], "bad.mlir:1:24"),
        (b"LOWTIDE\0\3\0\0\0\xff", [], "is a program file"),
        (b"tide.graph version 2 { tide.end_forward }", ["--budget", "ample"], "invalid budget"),
        (b"tide.graph version 2 { tide.end_forward }", ["--html", "bad.mlir"], "would overwrite"),
    ],
)
def test_bad_input_is_named(content, extra, message, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        (tmp_path / "bad.mlir").write_bytes(content)
    status, text = command("explain", "bad.mlir", *extra)
    assert status == 1 and message in text


def test_every_tool_has_the_same_version(command):
    assert command("--version") == (0, f"lowtide {lowtide.__version__}\n")
    for tool in ("lowtide-opt", "lowtide-compile", "lowtide-pack"):
        printed = subprocess.check_output([_native.find(tool), "--version"], text=True)
        assert printed == f"{tool} {lowtide.__version__}\n"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser(graph, command, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    assert command("explain", graph, "--html", tmp_path / "plan.html")[0] == 0
    count_colours = """id => {
        const {width, height} = element(id);
        const pixels = element(id).getContext("2d").getImageData(0, 0, width, height).data;
        return new Set(new Uint32Array(pixels.buffer)).size;
    }"""
    find_largest = """() => {
        const [first, last, start, bytes] = blocks.reduce((a, b) => b[3] > a[3] ? b : a);
        return {x: map.x((first + last + 1) / 2), y: map.y(start + bytes / 2)};
    }"""
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        faults, requests = [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "plan.html").as_uri())
        assert all(page.evaluate(count_colours, name) > 20 for name in ("time", "map", "frontier"))
        peaks, places = page.evaluate("[frontier.ticks.x, frontier.ticks.x.map(frontier.x)]")
        slopes = [
            (places[i + 1] - places[i]) / math.log(peaks[i + 1] / peaks[i])
            for i in range(len(peaks) - 1)
        ]
        assert len(slopes) > 1 and slopes == pytest.approx([slopes[0]] * len(slopes))
        assert math.log2(page.evaluate("map.ticks.y[1]")).is_integer()
        assert page.evaluate("STEPS.ticks(0, 937, 6)") == [0, 200, 400, 600, 800]
        page.hover("#map", position=page.evaluate(find_largest))
        assert "64 MiB" in page.inner_text("#tip")
        assert f"{__file__}:" in page.inner_text("#tip")
        assert "</script><img" in page.inner_text("#modules")
        assert page.title() == "Lowtide memory plan" and page.locator("img").count() == 0
        assert (faults, len(requests)) == ([], 1)
