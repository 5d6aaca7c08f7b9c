"""A loss head skips its ignored rows, and a tied embedding adds to its gradient in place."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import lowtide
from lowtide._run.programs import prologue
from support import assert_agrees, assert_same, compiled, leaf, memory_use, run_step, simplify

ROWS, WORDS = 256, 301


@pytest.fixture(autouse=True)
def small_heads_count(monkeypatch):
    monkeypatch.setattr(prologue, "_LEAST_LOGITS", 0)


def make_labels(share, shape=(ROWS,)):
    return torch.randint(WORDS, shape).masked_fill(torch.rand(shape) >= share, -100)


def count_multiplied_rows(step):
    """The rows of the logits that `step` makes."""
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        step()
    products = (e.input_shapes for e in profile.function_events if e.name == "aten::mm")
    return sum(shapes[0][0] for shapes in products if shapes[1][1] == WORDS)


def shifted(x, w, bias, labels):
    labels = F.pad(labels.view(4, -1), (0, 1), value=-100)[:, 1:].contiguous()
    return F.cross_entropy((x.view(4, -1, 8) @ w.T).float().view(-1, WORDS), labels.view(-1))


SKIPPING = {
    "mean": lambda x, w, b, y: F.cross_entropy(F.linear(x, w, b), y),
    "sum": lambda x, w, b, y: F.cross_entropy(x @ w.T + b, y, reduction="sum") / 7,
    "none": lambda x, w, b, y: F.cross_entropy(F.linear(x, w), y, reduction="none"),
    "weighted": lambda x, w, b, y: F.cross_entropy(x @ w.T, y, b.detach().abs()),
    "capped": lambda x, w, b, y: F.cross_entropy(3 * (x @ w.T / 3).tanh(), y),
    "shifted": shifted,
    "smoothed": lambda x, w, b, y: F.cross_entropy(x @ w.T, y, label_smoothing=0.1),
    "by rows": lambda x, w, b, y: F.cross_entropy(x @ w.T * x[:, :1], y),
    "masked z-loss": lambda x, w, b, y: (
        F.cross_entropy(z := x @ w.T, y) + z.logsumexp(-1).where(y != -100, 0).mean()
    ),
    "a column of labels": lambda x, w, b, y: F.cross_entropy(x @ w.T, torch.stack([y, y], 1)[:, 1]),
    "transposed": lambda x, w, b, y: F.cross_entropy(x.detach().T.contiguous().T @ w.T, y),
}
READING_ALL = {
    "returned": lambda x, w, b, y: (F.cross_entropy(z := x @ w.T, y), z),
    "z-loss": lambda x, w, b, y: F.cross_entropy(z := x @ w.T, y) + z.logsumexp(-1).mean(),
    "masked by a product": lambda x, w, b, y: (
        F.cross_entropy(z := x @ w.T, y) + (z.logsumexp(-1) * (y != -100)).mean()
    ),
    "masked the other way": lambda x, w, b, y: (
        F.cross_entropy(z := x @ w.T, y) + z.logsumexp(-1).where(y == -100, 0).mean()
    ),
    "by columns": lambda x, w, b, y: F.nll_loss((x @ w.T).log_softmax(0), y),
    "two labels": lambda x, w, b, y: (
        F.cross_entropy(z := x @ w.T, y) + F.cross_entropy(z, y.flip(0))
    ),
}


@pytest.mark.parametrize("name", [*SKIPPING, *READING_ALL])
def test_any_number_of_labels_gives_eagers_gradients(name):
    function = (SKIPPING | READING_ALL)[name]
    planned, tensors = compiled(function), [leaf(ROWS, 8), leaf(WORDS, 8), leaf(WORDS)]
    for share in (0.2, 1.0, 0.6):
        args = [*tensors, make_labels(share)]
        assert_same(run_step(planned, args, {}), run_step(function, args, {}))
    assert (f"?x{WORDS}" in simplify(lowtide.plans()[0])) == (name in SKIPPING)


def test_only_the_rows_that_count_are_multiplied(target):
    if target != "host":
        pytest.skip("reads the CPU's profiler")
    x, w = leaf(1024, 8, dtype=torch.double), leaf(WORDS, 8, dtype=torch.double)
    planned = compiled(lambda x, w, labels: F.cross_entropy(x @ w.T, labels))
    planned(x, w, make_labels(0.5, (1024,)))
    for kept in (128, 640, 64):
        labels = torch.randint(WORDS, (1024,)).masked_fill(torch.randperm(1024) >= kept, -100)
        assert count_multiplied_rows(lambda y=labels: planned(x, w, y)) == kept
    assert len(lowtide.plans()) == 1


def test_a_head_that_needs_every_row_stops_counting_labels(monkeypatch):
    planned, args = compiled(READING_ALL["z-loss"]), [leaf(ROWS, 8), leaf(WORDS, 8), leaf(WORDS)]
    planned(*args, make_labels(0.2))
    monkeypatch.setattr(prologue, "_run", lambda *args: pytest.fail("a probe ran"))
    planned(*args, make_labels(0.2))


def test_a_batch_without_labels_has_eagers_loss_and_no_gradient():
    function, args = SKIPPING["mean"], [leaf(ROWS, 8), leaf(WORDS, 8), leaf(WORDS)]
    got, want = (f(*args, make_labels(0)) for f in (compiled(function), function))
    gradients = (torch.autograd.grad(loss, args) for loss in (got, want))
    torch.testing.assert_close(*zip((got, want), gradients, strict=True), equal_nan=True)


@pytest.mark.parametrize("budget", ["auto", "min"])
def test_skipping_follows_symbolic_sizes_and_streams(budget):
    function, w, bias = SKIPPING["mean"], leaf(WORDS, 8), leaf(WORDS)
    planned = compiled(function, dynamic=True, budget=budget)
    for rows in (1000, 70, 513):
        args = [leaf(rows, 8), w, bias, make_labels(0.5, (rows,))]
        assert_same(run_step(planned, args, {}), run_step(function, args, {}))


def test_the_prediction_skips_too():
    function, args = (
        SKIPPING["mean"],
        [leaf(ROWS, 8), leaf(WORDS, 8), leaf(WORDS), make_labels(0.2)],
    )
    predicted = lowtide.plan(function, args, device=args[0].device.type)
    compiled(function)(*args).backward()
    assert predicted.peak_bytes == pytest.approx(lowtide.plans()[-1].peak_bytes, rel=0.02)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("family", ["Llama", "Gemma2", "Bert"])
def test_a_language_model_skips_its_prompts(family, dtype):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = getattr(hf, f"{family}Config")(vocab_size=WORDS, use_cache=False, **sizes, **heads)
    kind = hf.AutoModelForMaskedLM if family == "Bert" else hf.AutoModelForCausalLM
    model, ids = kind.from_config(config).eval(), torch.randint(WORDS, (2, 100))
    labels = ids.masked_fill(torch.arange(100) < 70, -100)

    def loss():
        with torch.autocast(ids.device.type, dtype, enabled=dtype is not None):
            return model(input_ids=ids, labels=labels).loss

    got, want = (
        {
            f"parameter {index}": gradient
            for index, gradient in enumerate(torch.autograd.grad(f(), list(model.parameters())))
        }
        for f in (compiled(loss), loss)
    )
    assert_same(got, want, 0.05 if dtype else 1e-4)
    assert f"?x{WORDS}" in simplify()


class Tied(nn.Module):
    def __init__(self, words, width, **options):
        super().__init__()
        self.embed = nn.Embedding(words, width, **options)

    def forward(self, ids):
        logits = F.linear(self.embed(ids).tanh(), self.embed.weight)
        return F.cross_entropy(logits.flatten(0, 1) / 8, ids.flatten().long())


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}, {"scale_grad_by_freq": True}])
def test_a_tied_embedding_has_eagers_gradient(options, dtype):
    assert_agrees(Tied(500, 8, **options), torch.randint(9, (40, 3), dtype=dtype).T)


def test_a_tied_embedding_follows_symbolic_sizes():
    model = Tied(20000, 4)
    twin = compiled(copy.deepcopy(model), dynamic=True)
    for shape in [(3, 30), (2, 7)]:
        args = [torch.randint(20, shape)]
        assert_same(run_step(twin, args, {}), run_step(model, args, {}))


def test_a_tied_embedding_holds_one_gradient(monkeypatch):
    monkeypatch.delenv("LOWTIDE_CHECK")
    model, ids = Tied(8192, 256), torch.randint(8192, (2, 16))
    planned = compiled(model)
    planned(ids).backward()
    model.zero_grad()
    assert memory_use(lambda: planned(ids).backward())[0] < 1.3 * model.embed.weight.nbytes
