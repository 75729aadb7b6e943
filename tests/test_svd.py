"""The truncated SVD of an uncentred matrix."""

import numpy as np
import pytest
import scipy.sparse
import torch
from oracle import contract_error, everyday, planted

import anypca

X = everyday(40, 12)


def assert_triplets(triplets, x, dtype=np.float64):
    u, s, vh = (np.asarray(a, dtype=float) for a in triplets)
    digits = 1e-5 if dtype == np.float32 else 1e-9
    assert contract_error(s, vh, x, dtype, center=False) <= 1
    np.testing.assert_allclose(u.T @ u, np.eye(len(s)), atol=digits)
    np.testing.assert_allclose(u * s, x @ vh.T, atol=digits * s[0])


@pytest.mark.parametrize("rank", [12, 2])
def test_triplets_are_in_the_library_of_the_matrix(lib, rank):
    x = X[:, np.arange(12) % rank]
    assert_triplets(map(lib.read, anypca.svd(lib(x), 5)), x, lib.dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "x",
    [X.T, X[:1], X[:, :1], 0 * X, np.ones((9, 9)), planted(30, 20, 0.3 ** np.arange(20), mean=0)],
)
def test_every_triplet_of_odd_matrices(x, dtype):
    x = x.astype(dtype)
    assert_triplets(anypca.svd(x, min(x.shape)), x, dtype)


def test_sparse_stacked_and_half_precision_input():
    thin = np.where(X > 1, X, 0)
    assert_triplets(anypca.svd(scipy.sparse.csr_array(thin), 3), thin)
    stack = np.stack([X, thin, 0 * X])
    for *triplets, x in zip(*anypca.svd(stack, 3), stack, strict=True):
        assert_triplets(triplets, x)
    half = torch.tensor(X, dtype=torch.bfloat16)
    assert_triplets((a.numpy() for a in anypca.svd(half, 3)), half.double().numpy(), np.float32)


@pytest.mark.parametrize("shape", [(7, 4), (4, 7)])
def test_gradients_match_finite_differences(shape):
    x = torch.tensor(np.random.default_rng(0).normal(size=shape), requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: anypca.svd(x, 2), x)


@pytest.mark.only("jax")
def test_it_is_differentiable_under_jit(lib):
    import jax

    def loss(x):
        u, s, vh = anypca.svd(x, 5)
        return (((u * s) @ vh) ** 3).sum()

    x = torch.tensor(X, requires_grad=True)
    loss(x).backward()
    lib.assert_close(jax.jit(jax.grad(loss))(lib(X)), x.grad)


@pytest.mark.parametrize(("x", "k"), [(X, 0), (X, 13), (X, 0.5), (X[0], 1), (X * np.nan, 1)])
def test_bad_arguments_are_refused(x, k):
    with pytest.raises(ValueError, match=r"k must be|needs a matrix|NaN"):
        anypca.svd(x, k)
