"""Sentence embeddings cut from 384 to 64 dimensions. Needs transformers."""

import re
from pydoc_data.topics import topics  # Python's own reference manual serves as text.

import torch
from transformers import AutoModel, AutoTokenizer

import anypca

NAME = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer, encoder = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME)
text = " ".join(" ".join(topics.values()).split())
sentences = sorted({s for s in re.split(r"(?<=\.) ", text) if 40 < len(s) < 200})


@torch.no_grad()
def embed(batch):
    tokens = tokenizer(batch, padding=True, return_tensors="pt")
    sums = (encoder(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1)
    return torch.nn.functional.normalize(sums)


def neighbours(x):
    return torch.cdist(x, x).fill_diagonal_(torch.inf).topk(10, largest=False).indices


x = torch.cat([embed(sentences[i : i + 64]) for i in range(0, len(sentences), 64)])
seen, unseen = x[::2], x[1::2]
pca = anypca.torch.PCA(384, 64).fit(seen)

print(f"{len(x)} sentences, {pca.explained_variance_ratio.sum():.0%} of the variance kept")
for name, small in {"PCA": pca(unseen), "the first 64 dimensions": unseen[:, :64]}.items():
    kept = (neighbours(small)[:, :, None] == neighbours(unseen)[:, None, :]).any(-1)
    print(f"{name}: {kept.float().mean():.0%} of the 10 nearest neighbours kept")
