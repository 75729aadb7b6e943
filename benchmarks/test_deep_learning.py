"""The layer's forward pass, and the cost of gradients and of compiling a fit."""

import jax
import jax.numpy as jnp
import pytest
import torch

import anypca
from anypca.bench import Workload

BATCH = Workload("batch", (4096, 768), 64)
FEW = Workload("few of many", (2300, 2100), 6)
WHITENED = Workload("whitened", (4096, 256), 256)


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


LOSSES = {
    "loss on variances": lambda model: model.explained_variance.sum(),
    "loss on directions": lambda model: (model.components**3).sum(),
}


@pytest.mark.parametrize("work", ["plain fit", *LOSSES])
@pytest.mark.parametrize("library", ["torch", "jax"])
def test_gradient_of_a_few_components(timed, prepare, library, work):
    workload, x, _ = prepare(FEW)
    group = f"6 of 2,100 components, {library}"

    def loss(x):
        return LOSSES.get(work, LOSSES["loss on directions"])(anypca.fit(x, workload.k))

    if library == "jax":
        x, call = jnp.asarray(x), jax.jit(jax.grad(loss) if work in LOSSES else loss)
        timed(group, work, lambda: call(x).block_until_ready())
    elif work in LOSSES:
        x = torch.from_numpy(x).requires_grad_()
        timed(group, work, lambda: torch.autograd.grad(loss(x), x))
    else:
        timed(group, work, lambda: loss(torch.from_numpy(x)))


def whitening_loss(x):
    return (anypca.whiten(x, eps=1e-5) ** 4).mean()


@pytest.mark.parametrize("work", ["plain", "gradient", "compiled gradient", "second derivative"])
def test_whitening_in_a_loss(timed, prepare, work):
    x = torch.from_numpy(prepare(WHITENED)[1]).requires_grad_()
    compiled = torch.compile(whitening_loss)

    def gradient_penalty():
        (gradient,) = torch.autograd.grad(whitening_loss(x), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)

    calls = {
        "plain": lambda: whitening_loss(x.detach()),
        "gradient": lambda: torch.autograd.grad(whitening_loss(x), x),
        "compiled gradient": lambda: torch.autograd.grad(compiled(x), x),
        "second derivative": gradient_penalty,
    }
    calls[work]()  # Compiling is not part of a step.
    timed("whiten in a loss, torch", work, calls[work])
