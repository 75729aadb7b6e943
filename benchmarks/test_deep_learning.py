"""The layer's forward pass, and gradients beside the frameworks' own SVD."""

import jax
import jax.numpy as jnp
import pytest
import torch

import anypca
from anypca.bench import Workload

BATCH = Workload("batch", (4096, 768), 64)


@pytest.mark.parametrize("method", ["anypca", "subtract + nn.Linear"])
@pytest.mark.parametrize("rows", [32, 4096])
def test_layer_forward(timed, prepare, rows, method):
    workload, x, _ = prepare(BATCH)
    x = torch.from_numpy(x)
    layer = anypca.torch.PCA(x.shape[1], workload.k).fit(x)
    linear, mean, x = layer.to_linear().requires_grad_(False), layer.mean, x[:rows]
    call = (lambda: layer(x)) if method == "anypca" else (lambda: linear(x - mean))
    timed(f"layer forward, {rows} rows", method, call)


def loss_by(method, xp, k):
    def loss(x):
        if method == "anypca":
            return (anypca.fit_transform(x, k)[1] ** 4).sum()
        centred = x - x.mean(0)
        return ((centred @ xp.linalg.svd(centred, full_matrices=False)[2][:k].T) ** 4).sum()

    return loss


@pytest.mark.parametrize("method", ["anypca", "svd"])
@pytest.mark.parametrize("library", ["torch", "jax"])
def test_forward_and_backward(timed, prepare, library, method):
    workload, x, _ = prepare(BATCH)
    group = f"forward and backward, {library}"
    if library == "torch":
        x, loss = torch.from_numpy(x).requires_grad_(), loss_by(method, torch, workload.k)
        timed(group, method, lambda: torch.autograd.grad(loss(x), x))
    else:
        x, gradient = jnp.asarray(x), jax.jit(jax.grad(loss_by(method, jnp, workload.k)))
        timed(group, method, lambda: gradient(x).block_until_ready())
