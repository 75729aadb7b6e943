"""In JAX a model has one tree structure, whatever it was fitted to."""

import numpy as np
import pytest
from oracle import everyday

import anypca

pytestmark = pytest.mark.only("jax")

X = everyday()


def test_the_structure_follows_neither_rows_nor_solver_nor_trace(lib):
    import jax

    models = [
        anypca.fit(lib(X), 4, solver="covariance"),
        anypca.fit(lib(X[:4]), 4, solver="gram"),
        jax.jit(lambda x: anypca.fit(x, 4, solver="covariance"))(lib(X)),
        anypca.fit(X, 4, solver="svd").to(lib(X)),
    ]
    assert len({jax.tree.structure(model) for model in models}) == 1
    assert len({jax.tree.structure(model.whitening("zca", 0.1)) for model in models}) == 1
    moved = jax.device_put(models)
    assert [model.solver for model in moved] == ["covariance", "gram", "covariance", "svd"]
    assert moved[0].components_for(0.4) == models[0].components_for(0.4) == 2
    assert repr(moved[0]) == repr(models[0])


def test_models_are_carried_through_scan_and_cond(lib):
    import jax

    whole, few = anypca.fit(X, 4), anypca.fit(X[:4], 4)
    x, other = lib(X), few.to(lib(X))

    def advance(model, swap):
        model = jax.lax.cond(swap, lambda: other, lambda: model)
        return model, model.whitening("zca", 0.1).transform(x)

    last, white = jax.lax.scan(advance, whole.to(x), lib([False, True], np.bool_))
    assert last.n_samples == 4
    lib.assert_close(white[0], whole.whitening("zca", 0.1).transform(X))
    lib.assert_close(white[1], few.whitening("zca", 0.1).transform(X))
