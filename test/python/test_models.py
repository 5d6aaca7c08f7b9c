"""Unmodified models at small sizes, against eager. Their kernels must also assemble for GPUs."""

import shutil
import subprocess
import sysconfig

import pytest
import torch
import torchvision
import transformers as hf

import lowtide
from support import assert_agrees

SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "vocab_size": 99,
}


def text():
    ids = torch.randint(99, (3, 21))
    return {
        "input_ids": ids,
        "labels": ids,
        "attention_mask": (torch.arange(21) < 18).long().repeat(3, 1),
    }


MODELS = {
    "bert": lambda: (hf.BertForMaskedLM(hf.BertConfig(**SMALL)), text()),
    "llama": lambda: (hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, use_cache=False)), text()),
    "convnext": lambda: (
        torchvision.models.ConvNeXt(
            [torchvision.models.convnext.CNBlockConfig(16, None, 2)], 0.2, 1.0, 10
        ),
        {"x": torch.randn(4, 3, 32, 32)},
    ),
    "resnet": lambda: (
        torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], 10),
        {"x": torch.randn(4, 3, 64, 64)},
    ),
}


def assert_assembles(plan, folder):
    ptxas = (
        shutil.which("ptxas", path=f"{sysconfig.get_path('purelib')}/nvidia/cu13/bin") or "ptxas"
    )
    plan.save_mlir(folder / "graph.mlir")
    options = ["--target=cuda", f"--budget={plan.budget}", f"--save-kernels={folder}"]
    subprocess.run(
        ["lowtide-compile", folder / "graph.mlir", *options, "-o", "/dev/null"], check=True
    )
    kernels = list(folder.glob("*.ptx"))
    assert len(kernels) > 5
    for kernel in kernels:
        for architecture in ("sm_80", "sm_90"):
            subprocess.run(
                [ptxas, f"-arch={architecture}", kernel, "-o", folder / "cubin"], check=True
            )


@pytest.mark.parametrize("name", MODELS)
def test_model(name, budget, tmp_path):
    model, inputs = MODELS[name]()
    assert_agrees(model.train(), kwargs=inputs, tolerance=1e-3, budget=budget, rng="eager")
    assert all(plan.planned_share == 1 for plan in lowtide.plans())
    if budget == "lean":
        assert_assembles(lowtide.plans()[0], tmp_path)


@pytest.mark.parametrize("name", MODELS)
def test_model_with_symbolic_sizes(name):
    model, inputs = MODELS[name]()
    assert_agrees(model.train(), kwargs=inputs, tolerance=1e-3, dynamic=True, rng="eager")


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.1), (torch.float16, 0.02)])
def test_half_precision(dtype, tolerance, autocast, tmp_path):
    model, inputs = MODELS["bert"]()
    model = model.eval() if autocast else model.eval().to(dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        got, _ = assert_agrees(model, kwargs=inputs, tolerance=tolerance)
    assert got["output 1"].dtype is dtype
    if autocast:
        assert_assembles(lowtide.plans()[0], tmp_path)
