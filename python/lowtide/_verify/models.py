"""The small models of `lowtide check`. Their sizes are odd, so that no last tile is a full one."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, HEADS = 64, 4  # Of attention.
WORDS = 4099
_EXPERTS = 8


class Dense(nn.Module):
    """Its kernels are maps, sums along short and long rows, sums down columns, and transposes."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.grow, self.shrink = (
            nn.LayerNorm(72),
            nn.Linear(72, 4500),
            nn.Linear(4500, 67),
        )
        self.across = nn.Linear(301, 33)

    def forward(self, x: Tensor) -> Tensor:
        wide = F.gelu(self.grow(self.norm(x)))
        y = self.shrink(wide * wide.log_softmax(-1).sigmoid()).softmax(-1)
        turned: Tensor = self.across(y.T.contiguous().tanh())
        return turned.float().square().mean()


def make_convolutions() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.SiLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(16, 16, 3, groups=16),
        nn.AvgPool2d(3, 2),
        nn.Conv2d(16, 24, 1),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.ConvTranspose2d(24, 5, 2, 2),
    )


class Language(nn.Module):
    """An embedding that is tied to the projection of a loss head."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 48)
        self.middle = nn.Sequential(
            nn.Linear(48, 200), nn.GELU(), nn.Linear(200, 48), nn.RMSNorm(48)
        )
        nn.init.normal_(self.embedding.weight, std=0.1)

    def score(self, words: Tensor, labels: Tensor) -> Tensor:
        logits = F.linear(self.middle(self.embedding(words)), self.embedding.weight).float()
        return -F.cross_entropy(logits, labels, reduction="none")

    def forward(self, words: Tensor, labels: Tensor) -> Tensor:
        return -self.score(words, labels).mean()


class Attention(nn.Module):
    """One call of attention. `groups` is the number of heads that its keys have."""

    def __init__(
        self, heads: int, groups: int, is_causal: bool, is_masked: bool, repeats: bool = False
    ) -> None:
        super().__init__()
        self.is_causal, self.is_masked, self.repeats = is_causal, is_masked, repeats
        self.parts = nn.ModuleList(nn.Linear(32, n * WIDTH, False) for n in (heads, groups, groups))
        self.out = nn.Linear(heads * WIDTH, 32, False)

    def forward(self, x: Tensor, is_token: Tensor) -> Tensor:
        q, k, v = (part(x).unflatten(2, (-1, WIDTH)).transpose(1, 2) for part in self.parts)
        if self.repeats:  # One head, at a stride of 0.
            k, v = k.expand_as(q), v.expand_as(q)
        mask = is_token[:, None, None, :] if self.is_masked else None
        if mask is not None and self.is_causal:
            positions = torch.arange(x.shape[1], device=x.device)
            mask = mask & (positions[:, None] >= positions)
        is_causal, is_grouped = self.is_causal and mask is None, k.shape != q.shape
        y = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=is_causal, enable_gqa=is_grouped
        )
        out: Tensor = self.out(y.transpose(1, 2).flatten(2))
        return out


class Attentions(nn.ModuleDict):
    """Each form has weights of its own, so the name of a wrong gradient tells the form."""

    def __init__(self, takes_masks: bool, takes_groups: bool) -> None:
        # With several heads of keys, a loop takes heads. With one, it takes pieces of the queries.
        shared = HEADS if takes_groups else 1
        forms = {
            "causal": Attention(HEADS, 2 if takes_groups else HEADS, True, False),
            "causal_one_head": Attention(shared, 1, True, False),
            "one_repeated_head": Attention(HEADS, 1, False, takes_masks, repeats=True),
        }
        if takes_masks:
            forms["padded_causal"] = Attention(HEADS, HEADS, True, True)
            forms["padded_causal_one_head"] = Attention(shared, 1, True, True)
        super().__init__(forms)

    def forward(self, x: Tensor, is_token: Tensor) -> Tensor:
        outputs: Sequence[Tensor] = [form(x, is_token) for form in self.values()]
        return torch.stack(tuple(outputs)).float().square().mean()


def make_deep() -> nn.Module:
    """Its weights are large enough to move to the host, and so are its activations."""
    return nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(96, 96), nn.Tanh())))


def make_decoder() -> nn.Module:
    down = nn.Conv2d(3, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU(), nn.AvgPool2d(3, 2, 1)
    up = nn.ConvTranspose2d(16, 16, 4, 2, 1), nn.SiLU(), nn.Conv2d(16, 2, 3, 2, 2, dilation=2)
    return nn.Sequential(*down, *up)


class Messages(nn.Module):
    """A network over the edges of a graph, whose results are summed at its nodes."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 16))

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        return x.index_add(0, edges[1], self.net(x[edges[0]]))


class Mixture(nn.Module):
    """Sorts its tokens by expert. With a `rank`, it trains adapters on frozen experts."""

    def __init__(self, width: int = 32, inner: int = 128, picked: int = 2, rank: int = 0) -> None:
        super().__init__()
        self.picked, self.router = picked, nn.Linear(width, _EXPERTS - 2)  # Two get no token.
        shapes = [(_EXPERTS, width, inner), (_EXPERTS, inner, width)]
        self.stacks = nn.ParameterList(torch.randn(s) / s[1] ** 0.5 for s in shapes)
        self.stacks.requires_grad_(not rank)
        thin = shapes if rank else []
        self.lefts = nn.ParameterList(torch.randn(*s[:2], rank) / s[1] ** 0.5 for s in thin)
        self.rights = nn.ParameterList(torch.randn(s[0], rank, s[2]) / 8 for s in thin)

    def find_stacks(self) -> Sequence[Tensor]:
        if not self.lefts:
            return tuple(self.stacks)
        up = self.stacks[0] + 0.5 * (self.lefts[0] @ self.rights[0])
        return up, torch.baddbmm(self.stacks[1], self.lefts[1], self.rights[1], alpha=2)

    def forward(self, x: Tensor) -> Tensor:
        shares, chosen = self.router(x).softmax(-1).topk(self.picked)
        chosen, order = chosen.flatten().sort()
        ends = torch.searchsorted(chosen, torch.arange(_EXPERTS, device=x.device), right=True).int()
        up, down = self.find_stacks()
        wide = F.silu(F.grouped_mm(x[order // self.picked], up, offs=ends))
        rows = F.grouped_mm(wide, down, offs=ends)
        rows = torch.empty_like(rows).index_copy(0, order, rows).view(*shares.shape, -1)
        return torch.add(x, (rows * shares.unsqueeze(-1)).sum(1))


class Sinks(Attention):
    """Attention in a window, written out with one more logit in each row."""

    def __init__(self) -> None:
        super().__init__(HEADS, 2, is_causal=True, is_masked=True)
        self.sinks = nn.Parameter(torch.randn(HEADS, 1, 1))

    def forward(self, x: Tensor, is_token: Tensor) -> Tensor:
        q, k, v = (part(x).unflatten(2, (-1, WIDTH)).transpose(1, 2) for part in self.parts)
        k, v = (each.repeat_interleave(HEADS // 2, 1) for each in (k, v))
        positions = torch.arange(x.shape[1], device=x.device)
        distance = positions[:, None] - positions
        is_shown = is_token[:, None, None, :] & (distance >= 0) & (distance < 100)
        scores = q @ k.transpose(2, 3) / 8 + torch.where(is_shown, 0, -torch.inf).to(q.dtype)
        logits = torch.cat([scores, self.sinks.expand(*scores.shape[:3], 1)], -1)
        out: Tensor = self.out((logits.softmax(-1)[..., :-1] @ v).transpose(1, 2).flatten(2))
        return out.float().square().mean()
