"""Telling, by documented calls alone, what torch's transforms have done to a tensor."""

import itertools
import pathlib
import re

import numpy as np
import pytest
import torch
from oracle import everyday
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

import anypca
from anypca._backend.torch_transforms import carries_gradient, is_plain, is_traced

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

TRANSFORMS = {
    "vmap": lambda f: lambda a: func.vmap(f)(a[None]).sum(),
    "grad": lambda f: lambda a: func.grad(f)(a).sum(),
    "jvp": lambda f: lambda a: func.jvp(f, (a,), (torch.ones_like(a),))[1],
}
NESTINGS = [names for depth in range(4) for names in itertools.product(TRANSFORMS, repeat=depth)]


def facts_under(names, x, change=lambda a: a):
    seen = []

    def function(a):
        b = change(a)
        seen.append((is_traced(b), carries_gradient(b), is_plain(b)))
        return (a**4).sum()

    for name in names:
        function = TRANSFORMS[name](function)
    function(x)
    return seen[0]


@pytest.mark.parametrize("names", NESTINGS, ids="-".join)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_every_nesting_is_recognised(names, requires_grad):
    x = torch.ones(3, requires_grad=requires_grad)
    is_differentiated = requires_grad or bool({"grad", "jvp"} & set(names))
    plain = not names and not requires_grad
    assert facts_under(names, x) == ("vmap" in names, is_differentiated, plain)
    assert facts_under(names, x, torch.detach) == ("vmap" in names, False, not names)
    assert facts_under(names, x.to("meta")) == (True, is_differentiated, plain)
    with FakeTensorMode():
        fake = torch.ones(3, requires_grad=requires_grad)
        assert facts_under(names, fake) == (True, is_differentiated, plain)


@pytest.mark.parametrize("names", [(), ("vmap",)])
def test_no_grad_stops_only_the_reverse_mode(names):
    with torch.no_grad(), forward_ad.dual_level():
        assert not facts_under(names, torch.nn.Parameter(torch.ones(3)))[1]
        assert facts_under(names, forward_ad.make_dual(torch.ones(3), torch.ones(3)))[1]


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_tensor_is_not_taken_for_a_wrapped_one(layout):
    x = torch.eye(3).to_sparse(layout=layout)
    assert is_plain(x)
    assert not is_traced(x)


FITS_THAT_READ_VALUES = {
    "iteration": lambda x: anypca.fit(x, 3, solver="randomized"),
    "narrow iteration": lambda x: anypca.fit(x, 20, solver="randomized"),
    "fraction": lambda x: anypca.fit(x, 0.5),
    "kernel fraction": lambda x: anypca.fit_kernel(x, 0.2),
}


@pytest.mark.parametrize("name", FITS_THAT_READ_VALUES)
def test_a_fit_that_reads_values_has_the_derivatives_of_autograd(name):
    def loss(x):
        return FITS_THAT_READ_VALUES[name](x).explained_variance.sum()

    x = torch.tensor(everyday(320, 300), requires_grad=True)
    (expected,) = torch.autograd.grad(loss(x), x)
    np.testing.assert_allclose(func.grad(loss)(x.detach()), expected, atol=1e-10)
    slope = func.jvp(loss, (x.detach(),), (expected,))[1]
    np.testing.assert_allclose(slope, expected.square().sum(), rtol=1e-6)


def test_a_mapped_model_exports():
    x = torch.tensor(everyday())
    model = anypca.fit(x[:100], 3)
    module = torch.nn.Module()
    module.forward = TRANSFORMS["vmap"](lambda a: model.transform(a).square().sum())
    program = torch.export.export(module, (x,)).run_decompositions()
    np.testing.assert_allclose(program.module()(2 * x), module(2 * x))


def test_a_model_works_under_functionalize():
    x = torch.tensor(everyday())
    model = anypca.fit(x, 3)
    functional = func.functionalize(model.transform)
    np.testing.assert_allclose(functional(x), model.transform(x))
    np.testing.assert_allclose(func.vmap(functional)(x[None])[0], model.transform(x))


def test_a_batch_too_large_to_reshape_compiles_whole():
    model = anypca.fit(torch.tensor(everyday()).float(), 3)
    x = torch.ones(12).expand(2**10, 2**9, 12)
    torch.compiler.reset()
    scores = torch.compile(model.transform, fullgraph=True, backend="eager")(x)
    np.testing.assert_allclose(scores[-1], model.transform(x[-1]), rtol=1e-5)


def test_nothing_private_in_torch_is_named():
    private = re.compile(r"(?<![\w.\"])torch\._|debug_unwrap|_dynamo_marked")
    for path in pathlib.Path(anypca.__file__).parent.rglob("*.py"):
        assert not private.search(path.read_text(encoding="utf-8")), path
