"""Plain losses under Lowtide, beside the chunked ones of PyTorch and Liger, at their defaults.

    tools/run uv pip install --python .venv/bin/python --no-deps liger-kernel
    tools/run python -m bench.memory.chunked_losses [LOSS ...]

Memory is the peak of PyTorch's allocator beyond the gradients, as a share of one set of logits.
The exit status is 1 if Lowtide takes more memory or more time than a peer.
"""

import argparse
import math
import sys

import torch
import torch.nn.functional as F
from liger_kernel import chunked_loss as liger
from torch import Tensor

from bench.harness.losses import Batch, make_batch
from bench.harness.tables import Table
from bench.memory.losses import MAX_ERROR, Figures, Loss, compare, measure


def score(logits: Tensor, b: Batch) -> Tensor:
    return logits.log_softmax(-1).gather(-1, b.tokens[..., None]).squeeze(-1)


def cross_entropy(b: Batch) -> Tensor:
    return F.cross_entropy(b.logits.flatten(0, 1), b.tokens.flatten())


def dpo(b: Batch) -> Tensor:
    chosen, rejected = (score(b.logits, b) - score(b.other_logits, b)).sum(-1).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def orpo(b: Batch) -> Tensor:
    chosen, rejected = score(b.logits, b).mean(-1).chunk(2)
    odds = chosen - rejected - torch.log1p(-chosen.exp()) + torch.log1p(-rejected.exp())
    return -chosen.mean() - 0.1 * F.logsigmoid(odds).mean()


def cpo(b: Batch) -> Tensor:
    chosen, rejected = score(b.logits, b).chunk(2)
    return -chosen.mean() - F.logsigmoid(0.1 * (chosen - rejected).sum(-1)).mean()


def simpo(b: Batch) -> Tensor:
    chosen, rejected = score(b.logits, b).mean(-1).chunk(2)
    return -chosen.mean() - F.logsigmoid(0.1 * (chosen - rejected) - 0.5).mean()


def is_liked(b: Batch) -> Tensor:
    return torch.arange(len(b.tokens)) % 2 == 0


def kto(b: Batch) -> Tensor:
    ratios = (score(b.logits, b) - score(b.other_logits, b)).sum(-1)
    return (1 - torch.sigmoid(0.1 * torch.where(is_liked(b), ratios, -ratios))).mean()


def grpo(b: Batch) -> Tensor:
    scores, advantages = score(b.logits, b), b.other_hidden[:, :1, 0]
    ratio, drift = (scores - scores.detach()).exp(), score(b.other_logits, b) - scores
    gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    return ((0.04 * (drift.exp() - drift - 1) - gain) * b.mask).sum() / b.mask.sum()


def jsd(b: Batch) -> Tensor:
    both = b.logits.log_softmax(-1), b.other_logits.log_softmax(-1)
    mixture = torch.logsumexp(torch.stack(both), 0) - math.log(2)
    first, second = (F.kl_div(mixture, each, reduction="none", log_target=True) for each in both)
    hard = F.nll_loss(both[0].flatten(0, 1), b.tokens.flatten())
    return (hard + (first + second).sum(-1).mean() / 2) / 2


def cosine(b: Batch) -> Tensor:
    logits = b.logits
    hard = F.cross_entropy(logits.flatten(0, 1), b.tokens.flatten())
    return (hard + (1 - F.cosine_similarity(logits, b.other_logits, -1)).mean() / 2) / 2


def list_peers() -> dict[Loss, Loss]:
    def preferring(module: torch.nn.Module) -> Loss:
        return lambda b: module(b.weight, b.hidden, b.tokens)

    def distilling(module: torch.nn.Module) -> Loss:
        return lambda b: module(
            b.hidden.flatten(0, 1),
            b.weight,
            b.other_hidden.flatten(0, 1),
            b.other_weight,
            b.tokens.flatten(),
        )

    def reference(b: Batch) -> dict[str, Tensor]:
        return {"ref_input": b.other_hidden, "ref_weight": b.other_weight}

    by_pairs, by_groups = liger.LigerFusedLinearDPOLoss(), liger.LigerFusedLinearGRPOLoss()
    by_likes = liger.LigerFusedLinearKTOLoss(use_ref_model=True)
    options = torch.nn.LinearCrossEntropyOptions()
    return {
        cross_entropy: lambda b: F.linear_cross_entropy(
            b.hidden.flatten(0, 1), b.weight, b.tokens.flatten(), options=options
        ),
        dpo: lambda b: by_pairs(b.weight, b.hidden, b.tokens, **reference(b)),
        orpo: preferring(liger.LigerFusedLinearORPOLoss()),
        cpo: preferring(liger.LigerFusedLinearCPOLoss()),
        simpo: preferring(liger.LigerFusedLinearSimPOLoss()),
        kto: lambda b: by_likes(b.hidden, b.weight, b.tokens, None, is_liked(b), **reference(b)),
        grpo: lambda b: by_groups(
            b.hidden, b.weight, b.tokens, b.mask, b.other_hidden[:, 0, 0], **reference(b)
        ),
        jsd: distilling(liger.LigerFusedLinearJSDLoss()),
        cosine: distilling(liger.LigerFusedLinearCosineSimilarityLoss()),
    }


def main() -> int:
    peers = {plain.__name__: (plain, peer) for plain, peer in list_peers().items()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("losses", nargs="*", help=f"by default, {', '.join(peers)}")
    for name, usual in {"batch": 8, "tokens": 2048, "width": 128, "words": 16384}.items():
        parser.add_argument(f"--{name}", type=int, default=usual)
    args = parser.parse_args()
    if unknown := set(args.losses) - peers.keys():
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(peers)}")

    def run(loss: Loss) -> Figures:
        """On a batch of its own, since Liger marks the sizes of its tensors as symbolic."""
        batch, elements = make_batch("", args.batch, args.tokens, args.width, args.words, False)
        return measure(loss, batch, 4 * elements)

    table = Table("Loss", "The peer's memory", "Lowtide's", "Time over the peer's", "Error")
    holds = True
    for name in args.losses or peers:
        torch.compiler.reset()
        plain, chunked = peers[name]
        planned = torch.compile(plain, backend="lowtide", options={"budget": "lean"})
        peer, ours = (run(loss) for loss in (chunked, planned))
        ratio, error = ours.seconds / peer.seconds, compare(ours, peer)
        table.add(name, f"{peer.share:.3f}", f"{ours.share:.3f}", f"{ratio:.2f}", f"{error:.0e}")
        holds &= ours.share <= peer.share and ratio <= 1 and error <= MAX_ERROR
    table.print()
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
