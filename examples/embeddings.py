"""How many cosine neighbours of sentence embeddings survive compression. Needs transformers."""

import re
from pydoc_data.topics import topics  # Python's own reference manual serves as text.

import torch
from torch.nn.functional import normalize
from transformers import AutoModel, AutoTokenizer

import anypca

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SIZES = (32, 64, 128, 256)
NEIGHBOURS = 10
BATCH = 64

tokenizer, encoder = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME)
text = " ".join(" ".join(topics.values()).split())
sentences = sorted({s for s in re.split(r"(?<=\.) ", text) if 40 < len(s) < 200})


@torch.no_grad()
def embed(batch):
    tokens = tokenizer(batch, padding=True, return_tensors="pt")
    sums = (encoder(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1)
    return normalize(sums)


def neighbours(x):
    cosines = normalize(x) @ normalize(x).T
    return cosines.fill_diagonal_(-torch.inf).topk(NEIGHBOURS).indices


def share_kept(small, full):
    matches = neighbours(small)[:, :, None] == neighbours(full)[:, None, :]
    return matches.any(-1).float().mean()


x = torch.cat([embed(sentences[i : i + BATCH]) for i in range(0, len(sentences), BATCH)])
seen, unseen = x[::2], x[1::2]

print(f"Fitted to {len(seen)} sentences, searched among {len(unseen)} others")
for k in SIZES:
    ways = {
        "center=False": anypca.fit(seen, k, center=False).transform(unseen),
        "center=True": anypca.fit(seen, k).transform(unseen),
        "the first columns": unseen[:, :k],
    }
    shares = [f"{name} {share_kept(small, unseen):.0%}" for name, small in ways.items()]
    print(f"{k} dimensions: {', '.join(shares)}")
