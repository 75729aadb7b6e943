"""A jitted training step with PCA in its loss, which keeps hidden features from collapsing."""

import jax
import jax.numpy as jnp
from sklearn.datasets import load_digits

import anypca

images, labels = load_digits(return_X_y=True)
x, targets = jnp.asarray(images / 16), jax.nn.one_hot(labels, 10)


def loss(weights, penalty):
    hidden = jnp.tanh(x @ weights[0])
    error = -jnp.mean(jnp.sum(targets * jax.nn.log_softmax(hidden @ weights[1]), axis=1))
    top_share = anypca.fit(hidden, 3).explained_variance_ratio.sum()
    return error + penalty * top_share, (error, top_share)


@jax.jit
def step(weights, penalty):
    gradients, figures = jax.grad(loss, has_aux=True)(weights, penalty)
    return jax.tree.map(lambda w, g: w - 0.3 * g, weights, gradients), figures


for penalty in (0.0, 1.0):
    weights = [0.1 * jax.random.normal(jax.random.key(0), shape) for shape in [(64, 32), (32, 10)]]
    for _ in range(300):
        weights, (error, top_share) = step(weights, penalty)
    print(f"penalty {penalty}: loss {error:.3f}, {top_share:.0%} of the variance in 3 components")
