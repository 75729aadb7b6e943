"""The torch layers."""

import copy
import io
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from oracle import everyday
from safetensors.torch import load_file, save
from torch.utils.data import DataLoader, TensorDataset

import anypca
from anypca.torch import PCA, BatchWhitening

pytestmark = pytest.mark.only("torch")

X = everyday()
SCORES = anypca.fit_transform(X, 4)[1]
IMAGES = X.reshape(10, 4, 5, 12).transpose(0, 3, 1, 2).copy()
SAVED = Path(__file__).parent / "saved"


def zca(x, eps=0.0, of=None):
    """The rows of `x`, whitened by the statistics of the rows `of`, or by their own."""
    of = x if of is None else of
    _, values, vectors = np.linalg.svd(of - of.mean(0), full_matrices=False)
    gains = (values**2 / (len(of) - 1) + eps) ** -0.5
    return (x - of.mean(0)) @ (vectors.T * gains) @ vectors


def grouped_zca(x, group_size, eps):
    runs = np.split(x, x.shape[1] // (group_size or x.shape[1]), axis=1)
    return np.hstack([zca(run, eps) for run in runs])


def trained(lib, **options):
    """A BatchWhitening in evaluation, whose running statistics are those of X."""
    layer = BatchWhitening(12, 0.1, momentum=None, **options).to(lib(X))
    layer(lib(X))
    return layer.eval()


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
    # The mean is stored to float32 in either precision, and the rest of it in `inverse_bias`.
    state = copy.deepcopy(layer).state_dict()
    np.testing.assert_allclose(lib.read(state["mean"]), X.mean(0), atol=1e-6, rtol=0)
    lib.assert_close(state["mean"] + state["inverse_bias"], X.mean(0))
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


# Tracing and state


def under_fake_tensors(layer, x):
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        layer(x)


def exported(layer, x, strict):
    return torch.export.export(torch.nn.Sequential(layer), (x,), strict=strict).module()(x)


TRACERS = {
    "export": lambda layer, x: exported(layer, x, strict=False),
    "strict export": lambda layer, x: exported(layer, x, strict=True),
    "compile": lambda layer, x: torch.compile(layer, fullgraph=True, backend="aot_eager")(x),
    "trace": lambda layer, x: torch.jit.trace(layer, x)(x),
    "fake": under_fake_tensors,
    "vjp": lambda layer, x: torch.func.vjp(layer, x)[0],
    "vmap": lambda layer, x: torch.func.vmap(layer)(x),
    "functional": lambda layer, x: torch.func.functional_call(
        layer, dict(layer.named_buffers()), x
    ),
}


@pytest.mark.single
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_layer_that_is_first_solved_under_a_tracer_stays_real(lib, tracer):
    x = lib(X)
    for layer, expected in ((PCA(12, 4).partial_fit(x), SCORES), (trained(lib), zca(X, 0.1))):
        torch.compiler.reset()
        if (result := TRACERS[tracer](layer, x)) is not None:
            lib.assert_close(result, expected)
        assert type(layer(x)) is torch.Tensor
        lib.assert_close(layer(x), expected)
        save(layer.state_dict())
        torch.save(layer, file := io.BytesIO())
        file.seek(0)
        lib.assert_close(torch.load(file, weights_only=False)(x), expected)


@pytest.mark.single
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiled_code_follows_the_layer_that_it_is_given(lib):
    torch.compiler.reset()
    apply = torch.compile(lambda layer, x: layer(x), backend="eager")
    x, layer = lib(X), PCA(12, 4)
    lib.assert_close(apply(PCA.from_model(anypca.fit(x, 4)), x), SCORES)
    with pytest.raises(RuntimeError, match="not fitted"):
        apply(layer.to(x), x)
    for stop in (100, 200):
        layer.partial_fit(x[stop - 100 : stop])
        lib.assert_close(apply(layer, x), anypca.fit(X[:stop], 4).transform(X))


@pytest.mark.single
def test_tracing_cannot_feed_a_layer_or_make_it_seem_fitted(lib):
    x, source = lib(X), torch.nn.Identity()
    layer = PCA(12, 4).partial_fit(x)
    source.register_forward_hook(lambda module, inputs, output: layer.partial_fit(output) and None)
    with pytest.raises(RuntimeError, match="has no values"):
        torch.export.export(source, (x,))
    lib.assert_close(layer(x), SCORES)

    fresh = PCA(12, 4).to(x)
    lib.assert_close(torch.func.functional_call(fresh, layer.state_dict(), x), SCORES)
    for use in (fresh, lambda x: torch.export.export(fresh, (x,))):
        with pytest.raises(RuntimeError, match="not fitted"):
            use(x)


@pytest.mark.parametrize(
    ("saved", "loading"),
    [
        ({"whiten": "pca"}, {}),
        ({}, {"whiten": "pca"}),
        ({"whiten": "zca"}, {"whiten": "pca"}),
        ({"whiten": "pca", "eps": 0.1}, {"whiten": "pca"}),
    ],
)
def test_a_state_dict_of_another_whitening_is_refused(lib, saved, loading):
    x = lib(X)
    layer = PCA(12, **loading).fit(x[:100])
    before = layer(x)
    with pytest.raises(RuntimeError, match=f"with whiten={saved.get('whiten')!r}"):
        layer.load_state_dict(PCA(12, **saved).fit(x).state_dict(), strict=False)
    assert torch.equal(layer(x), before)


def test_loading_other_layers_keeps_the_rows_seen(lib):
    layer = PCA(12, 4).partial_fit(lib(X[:100]))
    layer.load_state_dict({}, strict=False)
    lib.assert_close(layer.partial_fit(lib(X[100:]))(lib(X)), SCORES)


@pytest.mark.parametrize("whiten", [None, "pca", "zca"])
def test_to_model_after_fitting_and_after_loading(lib, whiten):
    options = {"feature_axis": 1, "standardize": True, "ddof": 0}
    expected = anypca.fit(IMAGES, 4, **options)
    fitted = PCA(12, 4, whiten=whiten, **options).partial_fit(lib(IMAGES))
    loaded = PCA(12, 4, whiten=whiten, feature_axis=1).to(lib(X))
    loaded.load_state_dict(fitted.state_dict())
    for layer in (fitted, loaded):
        model = layer.to_model()
        for buffer in layer.buffers():
            buffer.zero_()
        assert (model.n_samples, model.ddof) == (200, 0)
        for name in ("mean", "scale", "singular_values", "noise_variance", "total_variance"):
            lib.assert_close(getattr(model, name), getattr(expected, name))
        lib.assert_close(model.transform(lib(IMAGES)), expected.transform(IMAGES))
        lib.assert_close(model.log_likelihood(lib(IMAGES)), expected.log_likelihood(IMAGES))


@pytest.mark.single
def test_a_widened_layer_remembers_which_directions_were_rounding(lib):
    x = lib(X[:, :3] @ X[:3, :6])
    model = PCA(6).fit(x).double().to_model()
    np.testing.assert_allclose(float(model.hotelling_t2(x.double()).sum()), 3 * 199, rtol=1e-4)


# Release 0.1.0 wrote these layers' state, fitted to saved/rows.csv, and their first five outputs.
OLD_PCA_LAYERS = {
    "plain": {"n_components": 3},
    "standardized": {"n_components": 3, "standardize": True},
    "pca": {"n_components": 3, "whiten": "pca", "eps": 0.1, "standardize": True},
    "zca": {"whiten": "zca"},
    "few_rows": {"n_components": 3, "whiten": "zca", "eps": 0.1},
}


def old_state(lib):
    rows = np.loadtxt(SAVED / "rows.csv", delimiter=",", skiprows=1, encoding="utf-8")
    state = load_file(SAVED / f"state-dict-0.1.0-{lib.dtype.__name__}.safetensors")
    outputs = {name: state.pop(f"output.{name}") for name in [*OLD_PCA_LAYERS, "batch"]}
    return rows, state, outputs


def test_state_dicts_of_the_first_release(lib):
    rows, state, outputs = old_state(lib)
    net = torch.nn.ModuleDict({name: PCA(5, **given) for name, given in OLD_PCA_LAYERS.items()})
    net.update({"batch": BatchWhitening(5), "unfitted": PCA(5, 3)})
    x = lib(rows[:5])
    net.to(x).eval().load_state_dict(state, strict=True)
    net.load_state_dict(net.state_dict(), strict=True)
    for name, output in outputs.items():
        lib.assert_close(net[name](x), output, 0.1)
    lib.assert_close(net["unfitted"].partial_fit(lib(rows))(x), outputs["plain"])

    for name, given in OLD_PCA_LAYERS.items():
        layer, model = net[name], net[name].to_model()
        mapping = model.whitening(layer.whiten, layer.eps) if layer.whiten else model
        lib.assert_close(mapping.transform(x), outputs[name])
        if name != "few_rows":
            expected = anypca.fit(rows, layer.n_components, standardize="standardize" in given)
            for field in ("mean", "scale", "explained_variance_ratio", "noise_variance"):
                lib.assert_close(getattr(model, field), getattr(expected, field))


@pytest.mark.parametrize(
    ("name", "loading"),
    [
        ("pca", {"n_components": 3}),
        ("pca", {"n_components": 3, "whiten": "pca"}),
        ("plain", {"n_components": 3, "whiten": "pca"}),
        ("zca", {"whiten": "pca"}),
    ],
)
def test_an_old_state_dict_of_another_whitening_is_refused(lib, name, loading):
    net = torch.nn.ModuleDict({name: PCA(5, **loading)})
    with pytest.raises(RuntimeError, match="another whiten or eps"):
        net.load_state_dict(old_state(lib)[1], strict=False)


def test_images_on_the_wrong_axis_point_to_feature_axis(lib):
    images, fitted = lib(IMAGES), PCA(12, 4).fit(lib(X))
    for use in (fitted, fitted.fit, fitted.partial_fit, BatchWhitening(12, feature_axis=-1)):
        with pytest.raises(ValueError, match="make the layer with feature_axis=1"):
            use(images)
    with pytest.raises(ValueError, match="feature_axis=-1"):
        fitted.fit(images.split(2))


# In the place of BatchNorm


@pytest.mark.single
@pytest.mark.parametrize(
    ("shape", "memory_format"),
    [
        ((10, 12, 20), torch.contiguous_format),
        ((10, 12, 4, 5), torch.contiguous_format),
        ((10, 12, 4, 5), torch.channels_last),
        ((10, 12, 2, 2, 5), torch.channels_last_3d),
    ],
)
def test_the_output_has_the_memory_format_of_the_input(lib, shape, memory_format):
    x = lib(IMAGES).reshape(shape).contiguous(memory_format=memory_format)
    pca = PCA(12, 4, feature_axis=1).fit(x)
    outputs = [pca(x), pca.inverse(pca(x))]
    for group_size in (None, 4):
        layer = BatchWhitening(12, affine=False, group_size=group_size).to(x.device)
        outputs += [layer(x), layer.eval()(x)]
    for output in outputs:
        assert output.is_contiguous(memory_format=memory_format)


@pytest.mark.parametrize("group_size", [1, 4, 12])
def test_groups_are_whitened_apart(lib, group_size):
    layer, expected = trained(lib, group_size=group_size), grouped_zca(X, group_size, 0.1)
    lib.assert_close(layer(lib(X)), expected)
    lib.assert_close(layer.running_covariance[-1], np.cov(X.T)[-group_size:, -group_size:])
    images = expected.reshape(10, 4, 5, 12).transpose(0, 3, 1, 2)
    lib.assert_close(layer.train()(lib(IMAGES)), images)


@pytest.mark.single
@pytest.mark.parametrize("training", [True, False])
def test_gradients_through_groups(lib, training):
    x = lib(X[:8, :4], np.float64).requires_grad_()
    layer = BatchWhitening(4, 0.01, group_size=2).to(x)
    layer(x)
    assert torch.autograd.gradcheck(layer.train(training), x, fast_mode=True)


@pytest.mark.single
@pytest.mark.parametrize("group_size", [None, 4])
def test_an_overflow_makes_the_scaler_skip_its_step(lib, group_size):
    x = lib(X)
    net = torch.nn.Sequential(torch.nn.Linear(12, 12), BatchWhitening(12, group_size=group_size))
    net.to(x)(x)
    before = copy.deepcopy(net.state_dict())
    optimiser, scaler = torch.optim.SGD(net.parameters(), 1), torch.amp.GradScaler(x.device.type)
    x[3] = 1e6
    with torch.autocast(x.device.type, torch.float16):
        output = net(x)
    assert output.dtype == torch.float16
    assert output.isnan().all()
    scaler.scale(output.sum()).backward()
    scaler.step(optimiser)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)

    # These rows are finite, but their covariance is not.
    assert net(lib(1e25 * X)).isfinite().all()
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


@pytest.mark.single
@pytest.mark.parametrize("case", ["mixed sizes", "nearly collinear"])
def test_evaluation_keeps_every_direction_that_float32_rows_have(lib, case):
    x = np.random.default_rng(0).normal(size=(2000, 4))
    if case == "nearly collinear":
        x[:, 1] = x[:, 0] + 1e-4 * x[:, 1]
    else:
        x *= [2e5, 10, 1, 0.05]
    layer = BatchWhitening(4, eps=0, momentum=None).to(lib(x))
    layer(lib(x))
    loaded = BatchWhitening(4, eps=0).to(lib(x)).eval()
    loaded.load_state_dict(layer.state_dict())
    np.testing.assert_allclose(np.cov(lib.read(loaded(lib(x))).T), np.eye(4), atol=5e-3)


@pytest.mark.single
@pytest.mark.parametrize("group_size", [None, 2])
@pytest.mark.parametrize("momentum", [None, 0.9])
def test_evaluation_keeps_every_direction_that_float64_rows_have(lib, group_size, momentum):
    batches = np.random.default_rng(0).normal(size=(40, 50, 4))
    batches[..., 1] = batches[..., 0] + 1e-10 * batches[..., 1]
    layer, loaded = (
        BatchWhitening(4, 0, momentum, group_size=group_size).to(lib(X, np.float64))
        for _ in range(2)
    )
    for batch in batches:
        layer(lib(batch, np.float64))
    loaded.load_state_dict(layer.state_dict())
    # These rows have the running covariance, so they come out white.
    shares = np.full(40, 1 / 40) if momentum is None else 0.9 * 0.1 ** np.arange(40)[::-1]
    rows = np.sqrt(shares / 49)[:, None, None] * (batches - batches.mean(1, keepdims=True))
    rows = lib(rows.reshape(-1, 4), np.float64) + layer.running_mean
    white = lib.read(loaded.eval()(rows), np.float64)[:, : group_size or 4]
    np.testing.assert_allclose(white.T @ white, np.eye(group_size or 4), atol=1e-4)

    loaded.running_covariance.copy_(4 * torch.eye(group_size or 4))
    lib.assert_close(loaded(rows).to(lib(X)), lib.read(rows - layer.running_mean, np.float64) / 2)


def test_evaluation_keeps_a_column_far_smaller_than_the_others(lib):
    x = X * np.logspace(0, -12, 12)
    layer = BatchWhitening(12, eps=0).to(lib(x)).eval()
    layer.running_mean.copy_(lib(x.mean(0)))
    layer.running_covariance.copy_(lib(np.cov(x.T)))
    np.testing.assert_allclose(np.cov(lib.read(layer(lib(x))).T), np.eye(12), atol=1e-3)


@pytest.mark.single
def test_null_directions_are_zero_in_evaluation_as_in_training(lib):
    x = lib(np.hstack([X[:, :3], X[:, :1], np.full((200, 1), 7)]))
    layer = BatchWhitening(5, eps=0, momentum=None).to(x)
    in_training = lib.read(layer(x))
    np.testing.assert_allclose(
        np.linalg.eigvalsh(np.cov(in_training.T)), [0, 0, 1, 1, 1], atol=1e-4
    )
    lib.assert_close(layer.eval()(x), in_training)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("compiled", [False, True])
def test_the_evaluation_map_is_kept_and_never_stale(lib, compiled, monkeypatch):
    x, layer = lib(X), trained(lib)
    first = copy.deepcopy(layer.state_dict())
    torch.compiler.reset()
    evaluate = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer

    def check():
        values, vectors = np.linalg.eigh(lib.read(layer.running_covariance))
        matrix = (vectors / np.sqrt(values + layer.eps)) @ vectors.T
        expected = (X - lib.read(layer.running_mean)) @ matrix
        lib.assert_close(evaluate(x), expected)
        with monkeypatch.context() as patch:
            patch.delattr(torch.linalg, "eigh")
            lib.assert_close(evaluate(x), expected)

    changes = [
        lambda: (layer.train()(3 * x), layer.eval()),
        lambda: layer.load_state_dict(first),
        lambda: layer.running_covariance.mul_(2),
        lambda: layer.running_covariance.data.mul_(2),
        lambda: layer.running_mean.add_(1),
        lambda: setattr(layer, "running_covariance", 3 * layer.running_covariance),
        lambda: setattr(layer, "eps", 1.0),
        lambda: layer.double().float().to(x),
        lambda: (layer.train()(1e6 * x), layer.eval()),
        lambda: layer.running_covariance.copy_(first["running_covariance"]),
        layer.reset_running_stats,
    ]
    with torch.inference_mode():
        layer(x)
    check()
    for change in changes:
        change()
        check()


@pytest.mark.single
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_onnx(lib):
    import onnxruntime

    whitening = trained(lib, group_size=4)
    whitening(lib(X))
    whitening.running_covariance.data.mul_(2)
    net = torch.nn.Sequential(
        whitening, trained(lib), PCA(12, 4, feature_axis=1).partial_fit(lib(X))
    ).eval()
    images, shapes = lib(IMAGES), [{0: torch.export.Dim("batch")}]
    program = torch.onnx.export(net, (images[:3],), dynamic_shapes=shapes, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    (output,) = session.run(None, {session.get_inputs()[0].name: IMAGES.astype(np.float32)})
    lib.assert_close(net(images), output)


def test_running_statistics_follow_batch_norm(lib):
    x = lib(X)
    ours, theirs = BatchWhitening(12, momentum=0.3).to(x), torch.nn.BatchNorm1d(12, momentum=0.3)
    for layer in (ours, theirs.to(x)):
        for batch in x.split(60):
            layer(batch)
    assert (ours.num_features, int(ours.num_batches_tracked)) == (12, 4)
    lib.assert_close(ours.running_mean, lib.read(theirs.running_mean))
    lib.assert_close(ours.running_covariance.diagonal(), lib.read(theirs.running_var))

    late = BatchWhitening(12, device="meta").to_empty(device=x.device).to(x)
    for layer in (ours, late):
        torch.nn.init.constant_(layer.weight, 5)
        layer.reset_parameters()
        torch.testing.assert_close(layer.state_dict(), BatchWhitening(12).to(x).state_dict())


@pytest.mark.single
@pytest.mark.parametrize("group_size", [None, 4])
@pytest.mark.parametrize("count", [0, 1])
def test_a_batch_too_small_to_train_on(lib, count, group_size):
    layer, x = trained(lib, group_size=group_size), lib(X[:count])
    lib.assert_close(layer(x), grouped_zca(X, group_size, 0.1)[:count])
    with pytest.raises(ValueError, match=f"at least 2 samples in training.*has {count}"):
        layer.train()(x)


def test_bad_arguments():
    for use in (lambda: BatchWhitening(32, group=4), lambda: PCA(12).fit(X, group=4)):
        with pytest.raises(TypeError, match=r"process group.*group_size"):
            use()
    for group_size in (0, 5, 4.0, True):
        with pytest.raises(ValueError, match="divisor of num_features = 32"):
            BatchWhitening(32, group_size=group_size)
    with pytest.raises(ValueError, match="momentum"):
        BatchWhitening(32, momentum=2)
    with pytest.raises(TypeError, match="one feature_axis"):
        PCA(12, feature_axis=(1, 2))
