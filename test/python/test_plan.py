"""`lowtide.plan`: graphs on fake CUDA tensors, for a GPU that need not be there."""

import csv
import re
import subprocess
import sysconfig

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide import _native
from models import MODELS
from support import memory_use, mlp

PTXAS = f"{sysconfig.get_path('purelib')}/nvidia/cu13/bin/ptxas"


@pytest.fixture
def text(tmp_path):
    def read(plan):
        plan.save_mlir(tmp_path / "graph.mlir")
        return (tmp_path / "graph.mlir").read_text()

    return read


def callees(graph):
    return re.findall(r'tide.call \w+ "aten::(\w+)', graph)


@pytest.mark.parametrize("name", ["bert", "llama", "conformer", "resnet"])
def test_every_kernel_assembles_without_spills(name, tmp_path):
    model, inputs = MODELS[name]()
    plan = lowtide.plan(model.train(), kwargs=inputs, autocast=torch.bfloat16, device="a100-40gb")
    plan.save_mlir(tmp_path / "graph.mlir")
    command = [_native.find("lowtide-compile"), "graph.mlir", "--save-kernels=.", "-o", "program"]
    subprocess.run(command, cwd=tmp_path, check=True)
    with (tmp_path / "kernels.csv").open() as table:
        kernels = [row["name"] for row in csv.DictReader(table)]
    assert kernels
    for kernel in kernels:
        command = [PTXAS, "-v", "-arch=sm_80", f"{kernel}.ptx"]
        log = subprocess.check_output(command, cwd=tmp_path, stderr=subprocess.STDOUT, text=True)
        assert "0 bytes stack frame, 0 bytes spill stores" in log, kernel


@pytest.mark.parametrize(("dtype", "spelling"), [(torch.float16, "f16"), (torch.bfloat16, "bf16")])
def test_autocast_follows_the_rules_of_cuda(dtype, spelling, text):
    """On a CPU, autocast leaves softmax and layer norm in the half type."""
    model = nn.Sequential(nn.Linear(16, 24), nn.LayerNorm(24), nn.Linear(24, 40), nn.Softmax(-1))
    graph = text(lowtide.plan(model, [torch.randn(8, 16)], autocast=dtype, device="a100-40gb"))
    assert re.search(rf"aten::addmm.* -> \(tensor<8x40x{spelling}>\)", graph)
    assert re.search(r"tide.end_forward %\d+ : tensor<8x40xf32>", graph)
    assert not torch.is_autocast_enabled("cuda")


@pytest.mark.parametrize(
    ("device", "dtype", "masked", "kernel"),
    [
        ("a100-40gb", torch.bfloat16, False, "flash"),
        ("a100-40gb", torch.bfloat16, True, "efficient"),
        ("a100-40gb", torch.float32, False, "efficient"),
        ("t4", torch.float16, False, "efficient"),
        ("h100", torch.bfloat16, True, "cudnn"),
        ("a100-40gb", torch.float64, False, None),
    ],
)
def test_attention_is_the_kernel_that_the_gpu_would_pick(device, dtype, masked, kernel, text):
    x = torch.empty(2, 4, 100, 64, dtype=dtype, device="meta", requires_grad=True)
    mask = torch.empty(100, 100, dtype=torch.bool, device="meta") if masked else None

    def attend(x, mask):
        return F.scaled_dot_product_attention(x, x * 2, x + 1, mask, dropout_p=0.125)

    graph = text(lowtide.plan(attend, [x, mask], device=device))
    found = re.findall(r'tide.call \w+ "\w+::(\w*att\w*)"', graph)
    name = f"{kernel}_attention_dropout"
    name = "_scaled_dot_product_cudnn_attention" if kernel == "cudnn" else name
    assert found == ([name, f"{name}_backward"] if kernel else [])


def test_nothing_of_the_models_size_is_allocated():
    with torch.device("meta"):
        model, x = mlp(layers=2, width=4096), torch.empty(65536, 4096)
    plans = []
    held, _ = memory_use(lambda: plans.append(lowtide.plan(model, [x], device="h100")))
    weights = sum(weight.nbytes for weight in model.parameters())
    assert held < 2**20
    assert plans[0].peak_bytes > x.nbytes
    assert plans[0].total_bytes == plans[0].peak_bytes + weights + x.nbytes
    assert lowtide.plans() == []


def test_the_model_is_left_as_it_was():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    lowtide.plan(model, [torch.randn(4, 8)], loss=torch.sum, device="t4")
    torch.testing.assert_close(dict(model.state_dict()), before)
    assert all(weight.grad is None for weight in model.parameters())


def test_a_custom_backward_is_traced(text):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, scale, x):
            ctx.save_for_backward(x)
            return x.sin() * scale

        @staticmethod
        def backward(ctx, grad):
            return None, grad.cumsum(0) * ctx.saved_tensors[0]

    x = torch.randn(8, requires_grad=True)
    graph = text(lowtide.plan(lambda x: Sine.apply(2, x), [x], device="t4"))
    assert callees(graph) == ["cumsum"] and "math.sin" in graph and "tide.gradient 0" in graph


def test_budgets_apply():
    model, x = mlp(layers=8, width=256), torch.empty(16384, 256, device="meta")
    auto, least = (lowtide.plan(model, [x], device="t4", budget=b) for b in ("auto", "min"))
    assert least.peak_bytes < auto.peak_bytes
    with pytest.raises(lowtide.BudgetError) as error:
        lowtide.plan(model, [x], device="t4", budget="1MiB")
    assert error.value.smallest_bytes == least.peak_bytes


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"device": "tpu"}, ValueError, "knows no .*'tpu'.*a100-40gb"),
        ({"budget": "plenty"}, ValueError, "invalid budget"),
        ({"autocast": torch.float32}, ValueError, "autocast must be"),
        ({"args": torch.ones(2, 32)}, TypeError, "args must be a tuple"),
    ],
)
def test_bad_arguments_are_named(change, kind, message):
    with pytest.raises(kind, match=message):
        lowtide.plan(mlp(1), **{"args": [torch.ones(2, 32)], "device": "t4"} | change)
