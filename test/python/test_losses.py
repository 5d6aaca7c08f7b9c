"""`lowtide.attach` on trainers with all kinds of losses, against the same trainers without it."""

import functools

import kernels
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import lowtide
import support
from bench.harness.trainers import make_trainer
from tiny_trainers import assert_same_logs, attach, make_plain, save_model, weights

pytestmark = pytest.mark.filterwarnings("error::lowtide.UnplannedWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def with_logging(base):
    class Logging(base):
        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            self._metrics["train"]["mine"].append(loss.item())
            return loss

    return Logging


@pytest.mark.parametrize(
    ("kind", "settings", "most_plans"),
    [
        ("sft", {"derive": with_logging}, 1),
        ("reward", {}, 1),
        ("gkd", {"lmbda": 0.0}, 6),
        ("distillation", {}, 6),
    ],
)
def test_trl_trains_the_same_in_few_plans(kind, settings, most_plans, folder, tmp_path):
    def train(prepare):
        torch.manual_seed(0)
        given = {"bf16": False, "optim": "sgd", "learning_rate": 0.05} | settings
        trainer = make_trainer(kind, folder, str(tmp_path), 4, 192, **given)
        with torch.no_grad():  # A teacher has the weights that it had.
            for weight in trainer.model.parameters():
                weight.add_(torch.randn_like(weight), alpha=0.1)
        prepare(trainer).train()
        return trainer

    want, got = train(lambda trainer: trainer), train(lambda trainer: attach(trainer, "min"))
    support.assert_same(weights(got), weights(want))
    assert_same_logs(got, want)
    assert 1 <= len(lowtide.plans()) <= most_plans
    assert all(plan.planned_share == 1 for plan in lowtide.plans())


class Cached(hf.Trainer):
    """Embeds pieces without gradients, and again in backward with the same random state."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        def embed(ids):
            return model({"input_ids": ids})

        def replay(gradient):
            for ids, state, vector in zip(pieces, states, vectors, strict=True):
                with torch.random.fork_rng(), torch.enable_grad():
                    torch.set_rng_state(state)
                    again = embed(ids)
                    torch.testing.assert_close(again, vector)
                    (again * vector.grad * gradient).sum().backward()

        pieces = [inputs["input_ids"][at : at + 3, : 20 + at] for at in (0, 3, 6)]
        states, vectors = [], []
        for ids in pieces:
            states.append(torch.get_rng_state())
            with torch.no_grad():
                vectors.append(embed(ids).requires_grad_())
        every = torch.cat(vectors)
        loss = F.cross_entropy(every[:4] @ every[4:].T, torch.arange(4))
        loss.backward()
        loss = loss.detach().requires_grad_()
        loss.register_hook(replay)
        return loss


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(2048, 32), nn.Dropout(0.3), nn.Linear(32, 32))

    def forward(self, features):
        return self.layers(features["input_ids"]).tanh().mean(1)


def test_a_loss_that_runs_backward_itself_draws_eagers_dropout(folder, tmp_path):
    def train(prepare):
        torch.manual_seed(0)
        plain = make_plain(hf.Trainer, folder, tmp_path)
        plain.args.remove_unused_columns = False
        trainer = Cached(Encoder(), plain.args, train_dataset=plain.train_dataset)
        prepare(trainer).train()
        return weights(trainer)

    got = train(functools.partial(lowtide.attach, **support.DEFAULTS))
    assert len(lowtide.plans()) == 2
    support.assert_same(got, train(lambda trainer: trainer))


class NormKernel(nn.Module):
    """Like a native kernel, it cannot be traced."""

    @torch.compiler.disable
    def forward(self, hidden_states):
        return F.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


class RotaryKernel(nn.Module):
    @torch.compiler.disable
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        def turn(x):
            first, second = x.chunk(2, -1)
            return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

        return turn(q), turn(k)


class Repository:
    def __init__(self, layer):
        self.load = lambda: layer


def test_the_hubs_kernels_are_set_aside_for_the_step(folder, tmp_path):
    def train(prepare):
        trainer = make_plain(hf.Trainer, folder, tmp_path)
        trainer.args.eval_strategy, trainer.args.eval_steps = "steps", 2
        trainer.model.set_use_kernels(True)
        prepare(trainer).train()
        trainer.compute_loss(trainer.model.train(), next(iter(trainer.get_train_dataloader())))
        assert trainer.model.model.norm.forward.__func__ is NormKernel.forward
        rotary = trainer.model.model.layers[0].self_attn._kernel_funcs["rotary_pos_emb"]
        assert rotary.forward.__func__ is RotaryKernel.forward
        return weights(trainer)

    layers = {"RMSNorm": NormKernel, "rotary_pos_emb": RotaryKernel}
    with kernels.use_kernel_mapping({name: {"cpu": Repository(x)} for name, x in layers.items()}):
        support.assert_same(train(attach), train(lambda trainer: trainer))
    assert all(plan.eager_peak_bytes > 2**24 for plan in lowtide.plans())
    assert 1 <= len(lowtide.plans()) <= 2
