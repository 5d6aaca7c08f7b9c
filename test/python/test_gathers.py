"""A gather of rows is read within the kernels that use it."""

import pytest
import torch
import torch.nn.functional as F

import lowtide
from support import assert_agrees, compiled, leaf

ROWS, WIDTH, COUNT = 50, 40, 2003
GATHERS = {"aten::index", "aten::index_select", "aten::gather", "aten::embedding"}


def list_steps():
    return [step.name for step in lowtide.plans()[-1]._require_source().report.steps]


def list_gathers():
    return [name for name in list_steps() if name.partition(".")[0] in GATHERS]


def gather_in_every_way(x, stack, rows, signed):
    samples = torch.arange(len(stack))[:, None]
    spread = rows[None, :, None].expand(len(stack), -1, stack.shape[2])
    return (
        (x[signed] * x[rows]).sum(1),
        F.embedding(rows.expand(3, -1), x).tanh(),
        stack.index_select(1, rows).sum(1),
        stack[samples, signed].sin(),
        stack.gather(1, spread).cos(),
        x.T[:, signed] + 1,
        x.bfloat16()[:, 3:36][rows].float().square(),
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_form_agrees_with_eager(dynamic, both_generators):
    indices = torch.randint(ROWS, (COUNT,)), torch.randint(-ROWS, ROWS, (COUNT,))
    given = leaf(ROWS, WIDTH), leaf(3, ROWS, WIDTH), *indices
    assert_agrees(gather_in_every_way, *given, dynamic=dynamic, tolerance=2e-2)
    with torch.no_grad():
        got, want = compiled(gather_in_every_way, dynamic)(*given), gather_in_every_way(*given)
    torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-4)
    assert not list_gathers()


def test_backward_gathers_again_instead_of_saving():
    def pass_messages(x, source, target):
        x = x.cumsum(1)
        return (x[source] * x[target]).sigmoid().sum()

    assert_agrees(pass_messages, leaf(ROWS, WIDTH), *torch.randint(ROWS, (2, COUNT)))
    assert not list_gathers()
    assert lowtide.plans()[-1].saved_bytes < COUNT * WIDTH * 4


@pytest.mark.parametrize(
    ("gather", "bad"),
    [
        (lambda x, i: x[i], ROWS),
        (lambda x, i: x[i], -ROWS - 1),
        (lambda x, i: x.index_select(0, i), -1),
        (lambda x, i: x.view(5, -1, WIDTH)[i * 0, i // 5], ROWS),
    ],
)
@pytest.mark.host_assertion
def test_a_bad_index_is_an_error(gather, bad):
    step, rows = compiled(lambda x, i: gather(x, i).sin().sum()), torch.randint(ROWS, (COUNT,))
    step(x := leaf(ROWS, WIDTH), rows)
    rows[-1] = bad
    with pytest.raises(RuntimeError, match="out of bounds"):
        step(x, rows)


def test_a_result_does_not_overwrite_what_it_gathers_from():
    def shuffle(x, order):
        return (x.cumsum(1)[order] * 2).cumsum(1)

    assert_agrees(shuffle, leaf(COUNT, WIDTH), torch.randperm(COUNT))
    assert not list_gathers()


def add_at(x, first, second, third, values):
    return torch.ops.aten.index_put(x, [None, first, second, third], values, True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_slices_at_several_indices_are_added_whole(dynamic, target):
    indices = torch.randint(-5, 5, (7, 1)), torch.randint(-6, 6, (9,)), torch.tensor([[-1]])
    x = leaf(2, 4, 6, 5, 3).transpose(1, 3)
    assert_agrees(add_at, x, *indices, leaf(2, 7, 9, 3), dynamic=dynamic)
    assert any("index_add" in name for name in list_steps()) == (target == "host")


@pytest.mark.parametrize("bad", [(5, 0, 0), (-6, 0, 0), (2**62, 0, 0), (0, 6, 0), (1, 1, -5)])
@pytest.mark.host_assertion
def test_one_bad_index_among_several_is_an_error(bad):
    with pytest.raises((RuntimeError, IndexError), match=r"out of (bounds|range)"):
        compiled(add_at)(torch.zeros(2, 5, 6, 4, 3), *torch.tensor(bad)[:, None], leaf(2, 1, 3))


@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}, {"scale_grad_by_freq": True}])
@pytest.mark.parametrize(
    ("tokens", "width", "dtype"),
    [(0, 4, torch.int64), (40_001, 1, torch.int64), (9001, 37, torch.int64), (99, 8, torch.int32)],
)
def test_a_narrow_embeddings_gradient_has_eagers_bits(tokens, width, dtype, options):
    weight, tangent = leaf(ROWS, width), torch.randn(tokens, 2, width)
    ids = torch.randint(ROWS - 1, (2, tokens), dtype=dtype).t()

    def embed(weight, ids):
        return F.embedding(ids, weight, **options)

    got, wanted = (
        torch.autograd.grad(f(weight, ids), weight, tangent) for f in (compiled(embed), embed)
    )
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
