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
