"""Checkpoints inside a compiled function, and the memory that eager code holds around the plans."""

import copy
import warnings

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide._torch import tracer
from support import assert_same_gradients, compiled, memory_use, mlp

MIB = 2**20


def make_decoder(reentrant, lora=False):
    sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 512}
    config = hf.LlamaConfig(num_hidden_layers=2, num_attention_heads=2, use_cache=False, **sizes)
    model = hf.LlamaForCausalLM(config).train()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    adapters = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, adapters) if lora else model


@pytest.mark.parametrize(("reentrant", "lora"), [(False, False), (True, True)])
def test_the_librarys_checkpoints_give_one_graph(reentrant, lora):
    model, ids = make_decoder(reentrant, lora), torch.randint(256, (4, 128))
    twin = copy.deepcopy(model)
    model(input_ids=ids, labels=ids).loss.backward()
    compiled(twin, budget="1GiB")(input_ids=ids, labels=ids).loss.backward()
    assert_same_gradients(model, twin)
    [plan] = lowtide.plans()
    assert not tracer.breaks and plan.planned_share == 1
    # With room to spare, it keeps more than the layers' inputs.
    assert plan.saved_bytes > 2 * ids.numel() * 512 * 4


class Stashing(nn.Module):
    """Leaves a second loss behind, as a router does, and may count its calls."""

    def __init__(self, reentrant, counts=False):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.reentrant, self.counts, self.calls, self.extra = reentrant, counts, 0, None

    def block(self, x):
        if self.counts:
            self.calls += 1
        hidden = self.second(x).tanh()
        self.extra = hidden.square().sum()
        return 2 * hidden

    def forward(self, x):
        return (
            checkpoint(self.block, self.first(x), use_reentrant=self.reentrant).sum() + self.extra
        )


@pytest.mark.parametrize(
    ("reentrant", "counts", "reason"),
    [(False, False, None), (True, False, "reentrant"), (False, True, "the number 'calls'")],
)
def test_a_side_effect_is_traced_only_where_that_gives_eagers_results(reentrant, counts, reason):
    model, x = Stashing(reentrant, counts), torch.randn(4, 8)
    twin = copy.deepcopy(model)
    model(x).backward()
    compiled(twin)(x).backward()
    assert_same_gradients(model, twin)
    assert twin.calls == model.calls
    assert reason in tracer.breaks[0].reason if reason else not tracer.breaks


@pytest.mark.runs_no_graph
def test_other_backends_trace_as_they_did():
    compiled(nn.ReLU())
    with pytest.raises(Exception, match="side effect"):
        torch.compile(Stashing(False), backend="eager", fullgraph=True)(torch.randn(4, 8))


def make_broken(eager_layers):
    first, middle, last = mlp(2), torch.compiler.disable(mlp(eager_layers)), mlp(2)
    x = torch.randn(8192, 32)
    return lambda: last(middle(first(x))).square().mean()


@pytest.mark.parametrize("budget", ["auto", "lean", "24MiB"])
def test_memory_outside_the_plans_is_reported_once(budget):
    step = compiled(make_broken(6), budget=budget)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            step().backward()
    [warning] = (each for each in caught if each.category is lowtide.UnplannedWarning)
    assert "eager code" in str(warning.message) and f"{__file__}:" in str(warning.message)
    assert ("passed its budget of 24.0 MiB" in str(warning.message)) == (budget == "24MiB")
    assert min(plan.planned_share for plan in lowtide.plans()) < 0.5


def test_a_budget_leaves_room_for_eager_code():
    step = compiled(make_broken(1), budget="34MiB")
    with warnings.catch_warnings(action="ignore"):
        for _ in range(2):
            step().backward()
        assert memory_use(lambda: step().backward())[0] <= 34 * MIB


def test_a_loss_outside_the_graph_is_reported():
    head, x = compiled(nn.Linear(16, 4096), budget="lean"), torch.randn(2048, 16)
    with pytest.warns(lowtide.UnplannedWarning, match="together with its loss"):
        head(x).softmax(-1).log().sin().sum().backward()


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.mlp = nn.LayerNorm(64), nn.Linear(64, 192), mlp(1, 64)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x + self.mlp(x)


def test_a_checkpoint_around_a_graph_that_a_second_length_compiles_anew(budget):
    torch._C._dynamo.eval_frame._set_lru_cache(True)  # As it is in a new process.
    model, batches = Attending(), [torch.randn(4, n, 64, requires_grad=True) for n in (256, 192)]
    twin = copy.deepcopy(model)
    for function in (model, compiled(twin, budget=budget)):
        sum(checkpoint(function, x, use_reentrant=False).square().sum() for x in batches).backward()
    assert_same_gradients(model, twin)


def test_one_plan_never_reads_what_another_has_saved():
    functions = [compiled(lambda x: x.cos().sum()), compiled(lambda x: x.sin().sum())]
    x = torch.randn(64, requires_grad=True)
    loss = checkpoint(lambda x: functions.pop()(x), x, use_reentrant=False)
    with pytest.raises(RuntimeError, match="another of Lowtide's plans"):
        loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_traced_checkpoint_is_the_model_without_it(reentrant):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()), torch.randn(16, 8)
    twin = copy.deepcopy(model)
    model(x).square().sum().backward()
    compiled(lambda: checkpoint(twin, x, use_reentrant=reentrant).square().sum())().backward()
    assert_same_gradients(model, twin)
    torch.testing.assert_close(twin.state_dict(), model.state_dict())
