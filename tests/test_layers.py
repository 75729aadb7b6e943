"""The torch layers."""

import copy
import weakref

import numpy as np
import pytest
import torch
from oracle import everyday
from torch.utils.data import DataLoader, TensorDataset

import anypca
from anypca.torch import PCA, BatchWhitening

pytestmark = pytest.mark.only("torch")

X = everyday()
SCORES = anypca.fit_transform(X, 4)[1]


def test_fit_to_a_tensor_or_to_batches_smaller_than_k(lib):
    x = lib(X)
    for data in (x, DataLoader(TensorDataset(x, x[:, 0]), batch_size=3)):
        layer = PCA(12, 4).fit(data)
        lib.assert_close(layer(x), SCORES)
        lib.assert_close(layer.inverse(layer(x)), anypca.fit(X, 4).inverse_transform(SCORES))
    assert not list(layer.parameters())


@pytest.mark.parametrize("k", [4, 12])
@pytest.mark.parametrize("whiten", ["pca", "zca"])
def test_whitening_of_images(lib, whiten, k):
    images = X.reshape(10, 4, 5, 12).transpose(0, 3, 1, 2)
    expected = anypca.fit(images, k, feature_axis=1, standardize=True).whitening(whiten, 0.1)
    layer = PCA(12, k, whiten=whiten, eps=0.1, feature_axis=1, standardize=True).fit(lib(images))
    white = expected.transform(images)
    lib.assert_close(layer(lib(images)), white)
    lib.assert_close(layer.inverse(lib(white)), expected.inverse_transform(white))


@pytest.mark.single
def test_boolean_input(lib):
    x = lib(X > 1, bool)
    lib.assert_close(PCA(12, 4).fit(x)(x), anypca.fit_transform(X > 1, 4)[1])


def test_a_very_wide_tensor(lib):
    x = everyday(30, 5000)
    lib.assert_close(PCA(5000, 3).fit(lib(x))(lib(x)), anypca.fit_transform(x, 3)[1])


def test_partial_fit_in_a_hook_keeps_no_graph(lib):
    layer, source = PCA(12, 4), torch.nn.Identity()
    source.register_forward_hook(lambda module, inputs, output: layer.partial_fit(output) and None)
    for batch in np.split(X, 100):
        activations = lib(batch).requires_grad_() * 1
        source(activations)
        alive = weakref.ref(activations)
        del activations
        assert alive() is None
    lib.assert_close(copy.deepcopy(layer).weight, anypca.fit(X, 4).components)
    lib.assert_close(copy.deepcopy(layer).state_dict()["mean"], X.mean(0), 1e4)
    lib.assert_close(layer(lib(X)), SCORES)


def test_partial_fit_goes_on_from_fit_and_from_inference_mode(lib):
    with torch.inference_mode():
        layer = PCA(12, 4).fit(lib(X[:50])).partial_fit(lib(X[50:]))
        layer(lib(X))
    x = lib(X).requires_grad_()
    layer(x).sum().backward()
    lib.assert_close(x.grad[0], anypca.fit(X, 4).components.sum(0))


def test_state_dict_loads_into_a_fresh_layer(lib):
    x = lib(X)
    fitted, fresh = (torch.nn.Sequential(PCA(12, 4)).to(x) for _ in range(2))
    with pytest.raises(RuntimeError, match="not fitted"):
        fresh(x)
    fitted[0].fit(x)
    fresh.load_state_dict(fitted.state_dict())
    lib.assert_close(fresh(x), SCORES)
    with pytest.raises(RuntimeError, match="without its running statistics"):
        fresh[0].partial_fit(x)


@pytest.mark.single
def test_buffers_keep_their_digits_in_a_half_precision_network(lib):
    x = lib(X + 1e4)
    layer = PCA(12, 4).fit(x.double()).half()
    assert {b.dtype for b in layer.buffers()} == {torch.float32, torch.bool}
    lib.assert_close(layer(x), anypca.fit_transform(lib.read(x), 4)[1])
    assert layer(x.bfloat16()).dtype == torch.bfloat16


@pytest.mark.single
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compile_export_and_to_linear(lib):
    x = lib(X)
    layer = PCA(12, 4).partial_fit(x)
    for deployed in (
        torch.compile(copy.deepcopy(layer), fullgraph=True, backend="aot_eager"),
        torch.export.export(copy.deepcopy(layer), (x,)).module(),
        layer.to_linear(),
    ):
        lib.assert_close(deployed(x), SCORES)


def test_from_a_model_of_another_library(lib):
    lib.assert_close(PCA.from_model(anypca.fit(X, 4)).to(lib(X).device)(lib(X)), SCORES)


def test_bad_use(lib):
    with pytest.raises(ValueError, match=r"12 features.*11"):
        PCA(11, 4).fit(lib(X))
    with pytest.raises(ValueError, match=r"1 features.*12"):
        PCA(12, 4).fit(lib(X))(lib(X[:, :1]))
    with pytest.raises(ValueError, match="between 1 and in_features = 12"):
        PCA(12, 13)


def test_batch_whitening_in_training_and_evaluation(lib):
    images = lib(X.reshape(10, 4, 5, 12).transpose(0, 3, 1, 2))
    layer = BatchWhitening(12, eps=0.1, momentum=None).to(images)
    expected = anypca.whiten(lib.read(images), eps=0.1, feature_axis=1)
    lib.assert_close(layer(images), expected)
    layer(images + 2)
    lib.assert_close(layer.running_mean, X.mean(0) + 1)
    lib.assert_close(layer.running_covariance, np.cov(X.T))
    lib.assert_close(layer.eval()(images[:1] + 1), expected[:1])


@pytest.mark.single
def test_a_network_with_batch_whitening_trains_under_autocast(lib):
    torch.manual_seed(0)
    x, labels = lib(X), lib(SCORES[:, 3] > 0, np.int64)
    linear = torch.nn.Linear
    net = torch.nn.Sequential(
        linear(12, 40), torch.nn.ReLU(), BatchWhitening(40, 1e-2), linear(40, 2)
    ).to(x)
    optimiser = torch.optim.Adam(net.parameters(), 0.02)
    for _ in range(60):
        with torch.autocast(x.device.type, torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(net(x), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    exported = torch.export.export(net.eval(), (x,)).module()
    assert (exported(x).argmax(1) == labels).float().mean() > 0.9
