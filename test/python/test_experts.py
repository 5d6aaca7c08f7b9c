"""Mixtures of experts: grouped products in tiles, and adapters apart from their stacks."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import lowtide
import support
from bench.harness import hybrids
from loops import Loops
from lowtide._torch import tracer
from lowtide._verify.models import Mixture
from support import assert_agrees, compiled, leaf, memory_use


@pytest.fixture
def loops(monkeypatch, tmp_path):
    return Loops(monkeypatch, tmp_path)


def list_calls():
    return support.list_calls(support.simplify())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("ends", [[0, 1, 1, 700, 1000], [1000] * 5, [0, 0, 0, 0, 1000]])
def test_tiles_of_rows_meet_the_right_matrices(ends, dtype, loops):
    def run(x, up, down, ends):
        return F.grouped_mm(F.grouped_mm(x, up.mT, offs=ends).tanh(), down, offs=ends)

    loops.above(2**14)
    given = leaf(1000, 8, dtype=dtype), leaf(5, 256, 8, dtype=dtype), leaf(5, 256, 8, dtype=dtype)
    tolerance = 1e-4 if dtype is torch.float32 else 2e-2
    assert_agrees(run, *given, torch.tensor(ends, dtype=torch.int32), tolerance=tolerance)
    assert loops.count == 2 and b"grouped_outer_add" in loops.programs


def test_the_rows_of_a_mixture_never_exist_whole():
    model, x = Mixture(inner=1024, picked=4), torch.randn(2048, 32)
    assert_agrees(model, x, budget="min")
    planned = compiled(model, budget="min")
    planned(x).sum().backward()
    assert memory_use(lambda: planned(x).sum().backward())[0] < 4 * 2048 * 1024 * 4 / 2


def test_backward_holds_no_rows_in_the_order_of_their_tokens():
    model, x = Mixture(width=256, inner=64, picked=6), torch.randn(2048, 256)
    assert_agrees(model, x, budget="min")
    loss = compiled(model, budget="min")(x).sum()
    assert memory_use(loss.backward)[0] < 6 * x.nbytes


def test_an_order_that_no_sort_made_is_not_taken_for_a_permutation():
    def run(rows, shares, order):
        placed = torch.ones_like(rows).index_put((order.sort().values,), rows[:1].expand_as(rows))
        return (placed.view(*shares.shape, -1) * shares.unsqueeze(-1)).sum(1)

    assert_agrees(run, torch.randn(12, 8), leaf(6, 2), torch.randint(5, (12,)))


@pytest.mark.parametrize(
    ("width", "start", "step"), [(12, 1, 2), (12, 0, 3), (13, 0, 2), (12, 2, 2)]
)
def test_the_gradient_of_every_nth_column(width, start, step):
    assert_agrees(lambda x: x[:, start::step].exp(), leaf(5, width))
    assert ("slice_backward" in list_calls()) == (width % step > 0 or start >= step)


@pytest.mark.parametrize("rank", [1, 4])
def test_an_adapter_is_not_added_to_its_stack(rank):
    assert_agrees(Mixture(rank=rank), torch.randn(50, 32))
    assert not {"bmm", "baddbmm"} & set(list_calls())


def test_a_stack_that_is_trained_beside_its_adapter_gets_its_gradient():
    assert_agrees(Mixture(rank=4).requires_grad_(), torch.randn(50, 32))


def test_a_wide_adapter_stays_as_it_is_written():
    assert_agrees(Mixture(rank=32), torch.randn(50, 32))
    assert "baddbmm" in list_calls()


def test_a_changing_number_of_tokens(loops):
    loops.above(2**13)
    model = Mixture(rank=4)
    twin = copy.deepcopy(model)
    planned = compiled(twin, dynamic=True)
    for count in 250, 131, 3:
        x = torch.randn(count, 32)
        support.assert_same(support.run_step(planned, [x], {}), support.run_step(model, [x], {}))
    assert loops.count and len(lowtide.plans()) == 1


@pytest.mark.parametrize("name", hybrids.MIXTURES)
def test_pefts_adapters_on_stacked_experts_make_one_graph(name):
    model = hybrids.build(name)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    adapters = peft.LoraConfig(r=4, target_modules=[], target_parameters=stacks)
    model = peft.get_peft_model(model, adapters).train()
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        torch.nn.init.normal_(weight, std=0.1)
    ids = torch.randint(512, (2, 40))
    before = dict(model.named_parameters())
    assert_agrees(model, kwargs={"input_ids": ids, "labels": ids, "use_cache": False})
    assert len(lowtide.plans()) == 1 and "baddbmm" not in list_calls()
    assert all(before[name] is weight for name, weight in model.named_parameters())


def test_asking_for_router_logits_breaks_no_graph():
    def find_loss(model):
        return model(input_ids=ids, labels=ids, use_cache=False, output_router_logits=True).loss

    planned, ids = compiled(find_loss), torch.randint(512, (2, 40))
    config = hybrids.MIXTURES["qwen3-moe"](num_hidden_layers=1, router_aux_loss_coef=1.0)
    for _ in range(2):  # The second has no hooks yet either, and must not run without them.
        model = hf.Qwen3MoeForCausalLM(config)
        torch.testing.assert_close(planned(model), find_loss(model))
    assert not tracer.breaks
