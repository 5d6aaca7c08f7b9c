"""A loss whose products are deferred, against the same Python code in eager."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import trl.trainer.utils
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowtide
import support
from lowtide import _backend
from lowtide._options import Options
from lowtide._trainers import plain_losses
from lowtide._trainers.deferred import session
from lowtide._trainers.deferred.replay import Replays

CLASSES = 2048


def run(loss, compile=None, length=128):
    """What the loss gives and logs, and its gradients. Without `compile`, nothing is deferred."""
    torch.manual_seed(0)
    head, source = nn.Linear(16, CLASSES), torch.randn(4, length, 16, requires_grad=True)
    labels, logged = torch.randint(CLASSES, (4, length)), []
    labels[:, :40] = -100

    def call():
        return loss(head, source * 2, labels, logged)

    result = session.Session(Replays(compile)).run(call) if compile else call()
    assert type(result) is torch.Tensor
    result.backward()
    found = {"loss": result.detach(), "source": source.grad, "weight": head.weight.grad}
    return found | {f"log {i}": torch.as_tensor(each) * 1.0 for i, each in enumerate(logged)}


def entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


def with_metrics(head, x, labels, logged):
    logits = head(x)[:, :-1]
    loss = entropy(logits, labels[:, 1:])
    logged.append(loss.item())
    logged.append((logits.argmax(-1) == labels[:, 1:]).float().mean().item())
    return loss if loss > 0 else -loss


def with_picked_rows(head, x, labels, logged):
    counts = labels[:, 1:] != -100
    return entropy((head(x).float() / 2)[:, :-1][counts], labels[:, 1:][counts])


def with_a_masked_sum(head, x, labels, logged):
    with torch.no_grad():
        taught = head(x.flip(1)).log_softmax(-1)
    terms = F.kl_div(head(x).log_softmax(-1), taught, reduction="none", log_target=True)
    picked = terms[labels != -100]
    return picked.mean() + picked.sum(-1).square().mean()


def with_trls_helpers(head, x, labels, logged):
    plain_losses.install()
    logits, counts = head(x), labels[:, 1:] != -100
    scores = trl.trainer.utils.selective_log_softmax(logits[:, :-1], labels[:, 1:].abs(), 2, counts)
    return trl.trainer.utils.entropy_from_logits(logits[:, :-1]).mean() - scores.mean()


@pytest.mark.parametrize(
    "loss", [with_metrics, with_picked_rows, with_a_masked_sum, with_trls_helpers]
)
def test_the_logits_are_never_whole(loss):
    options, functions = Options.parse({"budget": "min", **support.DEFAULTS}), []

    def compile(function):
        functions.append(_backend.compile_function(function, options))
        return functions[-1]

    support.assert_same(run(loss, compile, 512), run(loss, length=512))
    assert len(functions) == len(lowtide.plans()) == (2 if loss is with_metrics else 1)
    for plan in lowtide.plans():
        assert plan.planned_share == 1
        assert plan.peak_bytes - plan.library_bytes < 4 * 512 * CLASSES * 4 / 4


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return 2 * x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0].cos()


def changes_its_labels(head, x, labels, logged):
    loss = (head(x).logsumexp(-1) + labels / 100).square().mean()
    labels.fill_(3)
    return loss + entropy(head(x), labels)


def changes_the_weights(head, x, labels, logged):
    with torch.no_grad():
        before = head(x)
        head.weight.data.mul_(0.5)
    return (head(x) - before).square().mean()


def changes_in_place(head, x, labels, logged):
    logits = head(x)
    first = logits.mean()
    logits /= 3
    logits[..., 5] = -1.0
    loss = entropy(Doubled.apply(logits), labels)
    loss += first
    return loss


def changes_a_view(head, x, labels, logged):
    logits = head(x)
    logits[:, :50].mul_(4)
    return entropy(logits, labels) + Doubled.apply(logits).mean()


def draws(head, x, labels, logged):
    noisy = F.dropout(head(x), 0.5)
    logged.append(torch.rand(()))
    return entropy(noisy, labels)


def calls_backward(head, x, labels, logged):
    entropy(head(x.detach()), labels).backward()
    logits = head(x)
    [slope] = torch.autograd.grad(logits.square().mean(), logits)
    return (head(x) * slope).sum()


def has_a_hook(head, x, labels, logged):
    logits = head(x)
    logits.register_hook(lambda gradient: 3 * gradient)
    return entropy(logits, labels) + entropy(Doubled.apply(logits), labels)


def has_late_hooks(head, x, labels, logged):
    logits = head(x)
    terms = logits.logsumexp(-1)
    first = terms.mean()
    loss = first + entropy(logits, labels)
    logged.append(loss.item())
    terms.register_hook(lambda gradient: gradient * (labels > 0))
    logged.append(loss.item())
    first.register_hook(lambda gradient: 5 * gradient)
    return loss


def asks_late_for_a_gradient(head, x, labels, logged):
    logits = head(x)
    loss = entropy(logits, labels)
    logged.append(loss.item())
    logits.register_hook(lambda gradient: gradient.clamp(max=1e-6))
    logged.append(torch.autograd.grad(loss, logits, retain_graph=True)[0].norm())
    return loss


def reuses_an_array(head, x, labels, logged):
    logits, bias, loss = head(x), np.zeros(CLASSES, "float32"), 0
    for row in range(2):
        bias[row::2] -= 5
        loss += entropy(logits[row] + torch.from_numpy(bias), labels[row])
    return loss


def has_a_checkpoint(head, x, labels, logged):
    def part(logits, x):
        return entropy(logits * x.sin().sum(-1, keepdim=True) + head(x), labels)

    return checkpoint(part, head(x), x, use_reentrant=False)


def changes_modes(head, x, labels, logged):
    with torch.autocast("cpu", torch.bfloat16):
        logits = head(x)
    loss = entropy(logits.float(), labels)
    with torch.no_grad():
        logged += [f"{loss:.3f}" == f"{loss.item():.3f}", logits.dtype is torch.bfloat16]
    return loss


def keeps_tensors(head, x, labels, logged):
    logits = head(x)
    logged += [logits.detach(), logits.max(-1).values.detach()]
    logged += [copy.deepcopy(logits.detach().sum()), pickle.loads(pickle.dumps(logits.data.std()))]
    return entropy(logits, labels)


def loops(head, x, labels, logged):
    logits, ends = head(x), (labels > 1000).sum(1)
    logged += [logits[i % 4, : ends[i % 4] + i].logsumexp(-1).mean().item() for i in range(12)]
    return sum(row[row.max(-1).values > 2].mean() for row in logits)


def compiles(head, x, labels, logged):
    return torch.compile(entropy, backend="eager")(head(x), labels)


@pytest.mark.parametrize(
    "loss",
    [
        *(changes_its_labels, changes_the_weights, changes_in_place, changes_a_view, draws),
        *(calls_backward, has_a_hook, has_a_checkpoint, changes_modes, keeps_tensors, loops),
        *(compiles, has_late_hooks, asks_late_for_a_gradient, reuses_an_array),
    ],
)
def test_any_code_means_what_it_does_in_eager(loss):
    support.assert_same(run(loss, lambda function: function), run(loss))


def test_a_loss_that_needs_its_logits_whole_is_told_so():
    with pytest.warns(lowtide.UnplannedWarning, match="16.0 MiB.*needed whole by dropout"):
        run(draws, lambda function: function, 512)


@pytest.mark.parametrize("eager_code", [F.dropout, Doubled.apply])
def test_a_hook_that_a_gradient_would_pass_by_is_refused(eager_code):
    def loss(head, x, labels, logged):
        logits = head(x)
        noisy = eager_code(logits.logsumexp(-1))
        logits.register_hook(lambda gradient: 3 * gradient)
        return noisy.mean()

    with pytest.raises(RuntimeError, match=r"register_hook.*as soon as"):
        run(loss, lambda function: function)
