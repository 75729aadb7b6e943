"""A low-rank adapter that starts as a weight's top singular vectors. Needs transformers.

The rest of the weight is frozen, so the network starts unchanged. This is PiSSA's initialisation.
"""

from pydoc_data.topics import topics  # Python's own reference manual serves as text.

import torch
from torch.nn.utils.parametrize import register_parametrization
from transformers import AutoModelForCausalLM, AutoTokenizer

import anypca

NAME = "distilbert/distilgpt2"
RANK, STEPS, TOKENS, LEARNING_RATE = 8, 10, 128, 1e-3


class Adapter(torch.nn.Module):
    """A weight as a frozen remainder, plus a product of two thin matrices that learn."""

    def __init__(self, weight):
        super().__init__()
        u, s, vh = anypca.svd(weight, RANK)
        self.left = torch.nn.Parameter(u * s.sqrt())
        self.right = torch.nn.Parameter(s.sqrt()[:, None] * vh)

    def forward(self, remainder):
        return remainder + self.left @ self.right

    def right_inverse(self, weight):
        return weight - self.left @ self.right


tokenizer = AutoTokenizer.from_pretrained(NAME)
network = AutoModelForCausalLM.from_pretrained(NAME).requires_grad_(False)
text, length = " ".join(topics["compound"].split()), (STEPS + 1) * TOKENS
tokens = tokenizer(text, truncation=True, max_length=length, return_tensors="pt").input_ids
*seen, unseen = tokens.split(TOKENS, dim=1)


def loss(batch):
    return network(batch, labels=batch).loss


print(f"loss on unseen text: {loss(unseen):.4f}")
for block in network.transformer.h:
    layer = block.attn.c_attn
    register_parametrization(layer, "weight", Adapter(layer.weight))
learning = [parameter for parameter in network.parameters() if parameter.requires_grad]
print(f"with adapters of {sum(p.numel() for p in learning):,} parameters: {loss(unseen):.4f}")

optimiser = torch.optim.Adam(learning, LEARNING_RATE)
for batch in seen:
    optimiser.zero_grad()
    loss(batch).backward()
    optimiser.step()
print(f"after {STEPS} steps: {loss(unseen):.4f}")
