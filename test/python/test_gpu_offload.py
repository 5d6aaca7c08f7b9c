"""Values, optimizer state and weights on the host, under an emulator that delays every copy."""

import copy
import functools

import bitsandbytes as bnb
import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lowtide
import support
from emulator import driver
from lowtide._ops import forms
from lowtide._run.updates import pinned, staging
from models import MODELS
from support import assert_agrees, compiled, memory_use, mlp

pytestmark = pytest.mark.cuda_executor
MIB = 2**20
adamw = functools.partial(optim.AdamW, lr=1e-2, eps=1e-3)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        widths = [(3, 16), (16, 32), (32, 32), (64, 16), (32, 3)]
        self.convolutions = nn.ModuleList(nn.Conv2d(a, b, 3, padding=1) for a, b in widths)

    def forward(self, x):
        first = self.convolutions[0](x).tanh()
        second = self.convolutions[1](nn.functional.avg_pool2d(first, 2)).tanh()
        x = self.convolutions[3](torch.cat([self.convolutions[2](second).tanh(), second], 1))
        x = nn.functional.interpolate(x.tanh(), scale_factor=2)
        return self.convolutions[4](torch.cat([x, first], 1))


def make_decoder():
    import transformers as hf

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=99, num_hidden_layers=3, use_cache=False, **sizes)
    ids = torch.randint(99, (4, 64))
    return hf.LlamaForCausalLM(config), {"input_ids": ids, "labels": ids}


JOBS = {
    "decoder": make_decoder,
    "resnet": MODELS["resnet"],
    "unet": lambda: (UNet(), {"x": torch.randn(4, 3, 32, 32)}),
}


def find_loss(output):
    return output.loss if hasattr(output, "loss") else output.square().mean()


def train_both(model, batch, make=adamw, steps=2, **options):
    twin = copy.deepcopy(model)
    optimizer, other = (make([w for w in m.parameters() if w.requires_grad]) for m in (model, twin))
    options = support.DEFAULTS | {"host_budget": "1GiB", "budget": "min"} | options
    step = lowtide.train_step(twin, other, loss=find_loss, **options)
    calls = options.get("accumulate", 1)
    for _ in range(steps):
        for _ in range(calls):
            loss = find_loss(model(**batch))
            (loss / calls).backward()
            assert_close(step(**batch), loss.detach(), rtol=2e-3, atol=1e-4)
        if "max_grad_norm" in options:
            nn.utils.clip_grad_norm_(model.parameters(), options["max_grad_norm"])
        optimizer.step()
        optimizer.zero_grad()
    assert_close(twin.state_dict(), model.state_dict(), rtol=1e-2, atol=1e-3)
    return step, twin, other, optimizer


@pytest.mark.parametrize("name", JOBS)
def test_everything_on_the_host(name):
    make = functools.partial(optim.SGD, lr=1e-3, momentum=0.9) if name == "resnet" else adamw
    _, twin, other, optimizer = train_both(*JOBS[name](), make, offload=("optimizer", "weights"))
    large = [weight for weight in twin.parameters() if weight.nbytes >= pinned.LEAST_BYTES]
    assert all(map(pinned.is_pinned, large))
    assert all(pinned.is_pinned(max(other.state[w].values(), key=torch.numel)) for w in large)
    want, got = (each.state_dict()["state"] for each in (optimizer, other))
    assert_close(got, want, rtol=5e-2, atol=1e-2)
    copies = lowtide.plans()[0]._require_source().report.copies
    assert any(c.is_to_host for c in copies) and any(c.is_of_input for c in copies)
    assert "Moved over the link" in lowtide.plans()[0].explain()


@pytest.mark.parametrize("dynamic", [False, True])
def test_values_wait_on_the_host_within_its_budget(dynamic):
    model, x = mlp(12, 32), torch.randn(1024, 32)
    times = []
    for host_budget in (0, MIB // 2, 64 * MIB):
        torch.compiler.reset()
        assert_agrees(model, x, budget="min", host_budget=host_budget, dynamic=dynamic)
        model.zero_grad()
        assert (0 < lowtide.plans()[-1].host_bytes <= host_budget) == bool(host_budget)
        times.append(lowtide.plans()[-1].seconds)
    assert times[2] < times[0]


@pytest.mark.emulated
def test_a_step_keeps_its_budget_and_pins_once(monkeypatch):
    monkeypatch.delenv("LOWTIDE_CHECK")
    model, x = mlp(12, 32), torch.randn(1024, 32)
    step = compiled(lambda: model(x).square().sum(), budget="min", host_budget="auto")
    loss = step()
    loss.backward(retain_graph=True)
    once = [weight.grad.clone() for weight in model.parameters()]
    loss.backward()
    assert_close([weight.grad / 2 for weight in model.parameters()], once)
    pins = driver().lowtideCountPins()
    model.zero_grad()
    assert memory_use(lambda: step().backward())[0] <= lowtide.plans()[0].peak_bytes
    assert driver().lowtideCountPins() == pins


def test_calls_that_wait_together_share_the_host():
    model, x = mlp(12, 32), torch.randn(1024, 32)
    step = compiled(lambda: model(x).square().sum(), budget="2MiB", host_budget="1MiB")
    with pytest.raises(lowtide.BudgetError):
        compiled(lambda: model(x).sum(), budget="64KiB", host_budget="1MiB")()
    losses = [step(), step()]
    assert sum(plan.host_bytes for plan in lowtide.plans()) <= MIB
    assert_close(*losses)


def test_adam_takes_a_large_weight_in_slices(monkeypatch):
    monkeypatch.setattr(staging, "_SLICE_BYTES", 24 * 1024)
    batch = {"input": torch.randn(16, 64)}
    step, twin, other, optimizer = train_both(mlp(3, 64), batch, steps=3, offload="optimizer")
    assert_close(other.state_dict()["state"], optimizer.state_dict()["state"], rtol=1e-2, atol=1e-4)
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    step(**batch)
    assert pinned.is_pinned(other.state[twin[0][1].weight]["exp_avg"])
    assert not pinned.is_pinned(twin[0][1].weight)


@pytest.mark.parametrize("options", [{"accumulate": 2}, {"max_grad_norm": 0.01}])
def test_gradients_that_must_be_kept_wait_on_the_host(options):
    train_both(mlp(3, 64), {"input": torch.randn(16, 64)}, offload="optimizer", **options)
    assert lowtide.plans()[0].keeps_gradients is None


def test_packed_weights_and_another_optimizer():
    def packed():
        layer = bnb.nn.Linear4bit(256, 256, compute_dtype=torch.float32, quant_type="nf4")
        return layer.requires_grad_(False).to("cpu")

    model = nn.Sequential(nn.Linear(64, 256), packed(), nn.Tanh(), packed(), nn.Linear(256, 64))
    make, batch = functools.partial(optim.RMSprop, lr=1e-3, eps=1e-2), {"input": torch.randn(8, 64)}
    twin = train_both(model, batch, make, offload=("weights", "optimizer"))[1]
    assert pinned.is_pinned(twin[1].weight)


def test_errors_come_before_anything_moves():
    model = mlp(2, 64)
    train = functools.partial(lowtide.train_step, model, adamw(model.parameters()))
    with pytest.raises(lowtide.BudgetError, match=r"host_budget.*takes 786432 bytes") as caught:
        train(offload=("optimizer", "weights"), host_budget="100KiB", **support.DEFAULTS)
    assert caught.value.smallest_bytes == 3 * 4 * 64 * 256 * 4
    assert not any(map(pinned.is_pinned, model.parameters()))
    with pytest.raises(ValueError, match="'optimizer', 'weights' or both"):
        train(offload="gradients")
    with pytest.raises(ValueError, match="invalid host_budget"):
        train(host_budget="plenty")
    if not torch.cuda.is_available():
        with pytest.raises(ValueError, match="trains on the CPU"):
            train(offload="optimizer", host_budget="1GiB")


@pytest.mark.emulated
def test_a_saved_tensor_hook_sees_nothing_that_a_copy_has_yet_to_fill():
    model, x, seen = mlp(12, 32), torch.randn(1024, 32), []
    want = torch.autograd.grad(model(x).square().sum(), [*model.parameters()])
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: seen.append(tensor.nbytes) or tensor.clone(), lambda tensor: tensor
    ):
        loss = compiled(lambda: model(x).square().sum(), budget="min", host_budget="64MiB")()
    assert max(seen) < lowtide.plans()[-1].host_bytes / 2
    assert_close(torch.autograd.grad(loss, [*model.parameters()]), want, rtol=1e-3, atol=1e-3)


@pytest.mark.emulated
def test_an_offloaded_weight_is_checked_on_its_fetched_copies(monkeypatch):
    model, x, summed = mlp(3, 64), torch.randn(512, 64), []
    options = {"offload": "weights", "host_budget": "1GiB", "budget": "min", **support.DEFAULTS}
    step = lowtide.train_step(
        model, adamw(model.parameters()), loss=find_loss, autocast=torch.bfloat16, **options
    )

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.overloadpacket in (torch.ops.aten.sum, torch.ops.aten.cat):
                summed.extend(t for t in tree_leaves(args) if torch.is_tensor(t))
            return op(*args, **kwargs or {})

    def backward_after(change, *args, **kwargs):
        model[1][1].weight.data[3, 5] += change
        with Watch():
            backward(*args, **kwargs)

    backward = torch.autograd.backward
    monkeypatch.setattr(torch.autograd, "backward", functools.partial(backward_after, 0))
    step(x)
    assert summed and not any(map(pinned.is_pinned, summed))
    monkeypatch.setattr(torch.autograd, "backward", functools.partial(backward_after, 1))
    with pytest.raises(RuntimeError, match="changed between forward and backward"):
        step(x)


def test_a_device_that_misreads_pinned_memory_trains_without_it(monkeypatch, tmp_path):
    monkeypatch.setenv("LOWTIDE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(forms, "_verdicts", {})
    monkeypatch.setattr(pinned, "_save_and_load", lambda tensor: tensor + pinned.is_pinned(tensor))
    with pytest.warns(RuntimeWarning, match=r"pinned memory in torch\.save differs"):
        twin = train_both(mlp(2, 64), {"input": torch.randn(16, 64)}, offload="weights")[1]
    assert not any(map(pinned.is_pinned, twin.parameters()))


def test_an_idle_weight_gets_no_state():
    model = mlp(2, 64)
    model.idle = nn.Parameter(torch.ones(64, 64))
    _, twin, other, _ = train_both(model, {"input": torch.randn(16, 64)}, offload="optimizer")
    assert twin.idle not in other.state and len(other.state) == 12
