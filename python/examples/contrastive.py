"""Train an encoder on a contrastive batch that is far too large to hold its activations."""

import argparse

import torch
import torch.nn.functional as F
import transformers as hf

import lowtide

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, default=1024, help="pairs in a batch")
pairs = parser.parse_args().size

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
encoder = hf.BertModel(hf.BertConfig(vocab_size=1000, num_hidden_layers=2, **sizes))
optimizer = torch.optim.AdamW(encoder.parameters())


@torch.compile(backend="lowtide", options={"budget": "min"})
def loss(queries: torch.Tensor, documents: torch.Tensor) -> torch.Tensor:
    left, right = (
        F.normalize(encoder(ids).last_hidden_state.mean(1)) for ids in (queries, documents)
    )
    return F.cross_entropy(20 * left @ right.T, torch.arange(pairs))


queries = torch.randint(1, 1000, (pairs, 32))
for _ in range(5):
    value = loss(queries, queries.roll(1, 1))
    value.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {value.item():.4f}")
print(lowtide.plans()[-1].explain())
