"""The host's rates are measured once, and then decide the predicted time. Nothing here is timed."""

import dataclasses
import os
import subprocess
import sys

import pytest
import torch

import lowtide
from lowtide._ops import operators, timings
from lowtide._toolchain import calibration, extension
from support import capture_graph, leaf, mlp

RATES = calibration.Rates(*[1e9] * len(dataclasses.fields(calibration.Rates)))


@pytest.fixture(autouse=True)
def new_machine(fresh_process, monkeypatch, tmp_path):
    monkeypatch.delenv("LOWTIDE_CALIBRATE")
    monkeypatch.setenv("LOWTIDE_CACHE_DIR", str(tmp_path))
    calibration._load.cache_clear()
    yield
    calibration._load.cache_clear()


def rates_in_a_new_process():
    calibration._load.cache_clear()
    return calibration.host_rates()


def test_measuring_leaves_the_callers_state_alone():
    state = torch.get_rng_state()
    with torch.autocast("cpu"), torch.device("meta"):
        rates = calibration.host_rates()
    assert min(dataclasses.astuple(rates)) >= 1
    assert torch.equal(torch.get_rng_state(), state)
    assert lowtide.plans() == []


@pytest.mark.parametrize("damage", ["", "[1]", '{"bytes": 1}', "NaN", "0"])
def test_rates_are_kept_unless_their_file_is_damaged(damage, monkeypatch, tmp_path):
    later = dataclasses.replace(RATES, flops=2e9)
    monkeypatch.setattr(calibration, "measure", iter([RATES, later]).__next__)
    assert [rates_in_a_new_process(), rates_in_a_new_process()] == [RATES, RATES]
    [path] = tmp_path.iterdir()
    is_number = damage in ("NaN", "0")
    wrong = damage.encode()
    path.write_bytes(path.read_bytes().replace(b"1000000000.0", wrong) if is_number else wrong)
    assert rates_in_a_new_process() == later


def test_calibration_can_be_turned_off(monkeypatch, tmp_path):
    monkeypatch.setenv("LOWTIDE_CALIBRATE", "0")
    assert calibration.host_rates() is None
    assert list(tmp_path.iterdir()) == []


def test_the_predicted_time_follows_the_rates(monkeypatch):
    def seconds(rates):
        monkeypatch.setattr(calibration, "host_rates", lambda: rates)
        torch.compiler.reset()
        with torch.device("cpu"):
            torch.compile(mlp(1, 64), backend="lowtide", options={"budget": "1GiB"})(leaf(1024, 64))
        return lowtide.plans()[-1].seconds

    flops = 6 * 2 * 1024 * 64 * 256  # Two products forward, and four backward.
    saved = seconds(RATES) - seconds(dataclasses.replace(RATES, flops=2e9))
    assert saved == pytest.approx(flops / 1e9 - flops / 2e9)


def test_a_grouped_product_is_priced_by_its_arithmetic():
    rows, experts, ends = leaf(64, 32), leaf(4, 32, 16), torch.tensor([8, 24, 40, 64]).int()
    graph = capture_graph(torch._grouped_mm, rows.bfloat16(), experts.bfloat16(), ends)
    nodes = filter(operators.is_product, [*graph.forward, *graph.backward])
    assert [operators.describe(node).flops for node in nodes] == [2 * 64 * 32 * 16] * 3


def test_an_unknown_call_is_timed_once_and_priced_by_that(monkeypatch):
    def seconds():
        torch.compiler.reset()
        monkeypatch.setattr(timings, "_known", {})
        torch.compile(lambda x: x.cumprod(-1), backend="lowtide")(torch.ones(512, 512))
        return lowtide.plans()[-1].seconds

    monkeypatch.setattr(calibration, "host_rates", lambda: RATES)
    monkeypatch.setattr(timings, "_measure", lambda node: 3.0)
    assert seconds() == pytest.approx(3, rel=0.01)
    monkeypatch.setattr(timings, "_measure", lambda node: 1 / 0)
    assert seconds() == pytest.approx(3, rel=0.01)


@pytest.mark.parametrize("products", ["library"], indirect=True)
@pytest.mark.parametrize("is_own_faster", [False, True])
def test_attention_of_halves_takes_the_time_of_its_faster_form(
    monkeypatch, is_own_faster, products
):
    rates = dataclasses.replace(RATES, attention_flops=4e9 if is_own_faster else 1e9)
    monkeypatch.setattr(calibration, "host_rates", lambda: rates)
    monkeypatch.setattr(timings, "_find_seconds", lambda node: 3.0)
    heads = torch.ones(3, 4, 4, 256, 64, dtype=torch.bfloat16).unbind()
    torch.compile(torch.nn.functional.scaled_dot_product_attention, backend="lowtide")(*heads)
    assert lowtide.plans()[-1].seconds == pytest.approx(3 / 4 if is_own_faster else 3, rel=0.1)


@pytest.mark.parametrize("products", ["own"], indirect=True)
def test_the_executors_own_attention_stays_in_bf16(monkeypatch, products):
    if not extension.runtime().has_own_products():
        pytest.skip("needs AVX-512 with bf16")
    rates = dataclasses.replace(RATES, attention_flops=4e9)
    monkeypatch.setattr(calibration, "host_rates", lambda: rates)
    monkeypatch.setattr(timings, "_find_seconds", lambda node: 3.0)
    heads = torch.ones(3, 4, 4, 256, 64, dtype=torch.bfloat16).unbind()
    torch.compile(torch.nn.functional.scaled_dot_product_attention, backend="lowtide")(*heads)
    assert "<wide" not in lowtide.plans()[-1]._require_source().text
    assert lowtide.plans()[-1].seconds < 0.2


def test_products_can_be_left_to_pytorch():
    code = """if True:
        import torch
        for dtype in torch.float32, torch.bfloat16:
            a, b = torch.randn(2, 300, 300, dtype=dtype)
            assert torch.equal(torch.compile(lambda a, b: a @ b, backend="lowtide")(a, b), a @ b)
    """
    settings = {"LOWTIDE_OWN_PRODUCTS": "0", "LOWTIDE_CALIBRATE": "0"}
    assert subprocess.call([sys.executable, "-c", code], env=os.environ | settings) == 0
