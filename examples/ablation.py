"""Every layer of a language model in one pass, and the cost of removing its top components.

Needs transformers.
"""

import functools
from pydoc_data.topics import topics  # Python's own reference manual serves as text.

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import anypca

NAME = "distilbert/distilgpt2"
COMPONENTS, BATCHES, BATCH_SIZE, TOKENS = 4, 8, 8, 64

torch.set_grad_enabled(False)
tokenizer, network = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
texts = [" ".join(text.split()) for text in topics.values()]
*seen, unseen = (
    tokenizer(
        texts[start : start + BATCH_SIZE],
        padding=True,
        truncation=True,
        max_length=TOKENS,
        return_tensors="pt",
    )
    for start in range(0, (BATCHES + 1) * BATCH_SIZE, BATCH_SIZE)
)


def forward(tokens):
    """What goes into each block, and which tokens count."""
    states = network.transformer(**tokens, output_hidden_states=True).hidden_states[:-1]
    mask = tokens.attention_mask.clone()
    mask[:, 0] = 0  # The first token's activations are massive, and would fill the top components.
    return {"states": torch.stack(states).flatten(1, 2), "mask": mask.flatten()}


def loss():
    labels = unseen.input_ids.masked_fill(unseen.attention_mask == 0, -100)  # -100 is ignored.
    return network(**unseen, labels=labels).loss


def ablate(model, block, inputs):
    states, *others = inputs
    return torch.cat([states[:, :1], model.remove(states[:, 1:])], dim=1), *others


models = anypca.fit_stream(
    map(forward, seen),
    COMPONENTS,
    select=lambda batch: batch["states"],  # (layers, tokens, 768)
    weights=lambda batch: batch["mask"],  # (tokens,), the same for every layer
    stacked=True,
)

print(f"loss on unseen text: {loss():.2f}")
for i, block in enumerate(network.transformer.h):
    with block.register_forward_pre_hook(functools.partial(ablate, models[i])):
        share = models[i].explained_variance_ratio.sum()
        print(
            f"block {i}, less {COMPONENTS} components ({share:.0%} of the variance): {loss():.2f}"
        )
