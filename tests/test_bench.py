"""The benchmark tool. Nothing here depends on how long anything takes."""

import json
import subprocess
import sys

import backends
import numpy as np
import pytest
from oracle import centred, column_norms, everyday, floors

import anypca
from anypca import _tuning, bench
from anypca._backend import backend_of
from anypca.bench.__main__ import main
from anypca.bench._reference import dense_reference


def test_every_workload_and_peer_runs_and_agrees_with_the_oracle():
    workloads = [workload.shrunk() for workload in bench.WORKLOADS.values()]
    report = bench.run(workloads, backends=["numpy", "torch"], peers=True, seconds=0)
    assert [row for row in report.rows if row.note] == []
    assert max(row.error for row in report.rows if not row.is_peer) < 1e-4
    assert {row.workload for row in report.rows if report.rival(row)} == set(bench.WORKLOADS)


def test_own_file_with_json_and_chart(tmp_path, capsys):
    np.save(tmp_path / "$mine$.npy", np.asfortranarray(everyday()).astype(">f8"))
    paths = {
        option: str(tmp_path / name)
        for option, name in [("--json", "a.json"), ("--chart", "a.png")]
    }
    arguments = [
        "--file",
        str(tmp_path / "$mine$.npy"),
        "-k",
        "0.9",
        "--seconds",
        "0",
        "--solver",
        "auto",
    ]
    assert main([*arguments, "--backend", "numpy", "torch-mps", *sum(paths.items(), ())]) == 0
    assert "$mine$ 200×12" in capsys.readouterr().out
    first, second = json.loads((tmp_path / "a.json").read_text())["rows"]
    assert first["error"] < 1e-5
    assert first["peak_bytes"] > 0
    assert bool(second["note"]) != bool(second["seconds"])
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("contents", [b"1,2\n3,4\n", b""])
def test_a_bad_file_is_named(tmp_path, capsys, contents):
    (tmp_path / "mine.npy").write_bytes(contents)
    with pytest.raises(SystemExit):
        main(["--file", str(tmp_path / "mine.npy")])
    assert "mine.npy as a .npy file" in capsys.readouterr().err


def test_the_gpu_benchmark_runs_on_the_cpu(tmp_path):
    table, figures = tmp_path / "gpu.md", tmp_path / "gpu.json"
    files = ["--markdown", str(table), "--json", str(figures)]
    assert main(["--gpu", "--small", "--backend", "torch", *files]) == 0
    for words in ("bfloat16", "gram + eigh", "cov + eigh", "Gain from the top-k", "(9 of 9 rows)"):
        assert words in table.read_text(encoding="utf-8")
    assert "not run" not in table.read_text(encoding="utf-8")
    ours = [row for row in json.loads(figures.read_text())["rows"] if not row["is_peer"]]
    assert all(row["is_accurate"] for row in ours)
    assert sum(row["gain"] is not None for row in ours) == 4 * 9


def test_each_route_is_turned_off_for_its_own_row_alone(monkeypatch):
    seen, fit = set(), anypca.fit

    def watched(x, *args, **options):
        constants = vars(backend_of(x).profile).items()
        seen.add(" ".join(name for name, _ in constants - vars(_tuning.TENSOR_CORES).items()))
        return fit(x, *args, **options)

    ops = backend_of(np.zeros(1))
    monkeypatch.setattr(ops, "profile", _tuning.TENSOR_CORES)
    monkeypatch.setattr(anypca, "fit", watched)
    bench.run([bench.Workload("a", (50, 5), 2)], backends=["numpy"], routes=True, seconds=0)
    changed = {"half_scatter_cost", "filter_step_cost", "unshifted_entries", "largest_float64_eigh"}
    assert seen == {"", *changed}
    assert ops.profile is _tuning.TENSOR_CORES


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_dearer_peers_join_until_one_is_accurate(backend):
    rng = np.random.default_rng(0)
    x = rng.normal(100, size=(600, 6)).astype(np.float32)
    x[:, 3] *= 1e-4
    x[:, 2] = x[:, 1]
    report = bench.run(
        [bench.Workload("a", x.shape, 6, data=x)], backends=[backend], peers=True, seconds=0
    )
    assert [row for row in report.rows if row.note] == []
    assert any(row.is_peer and not row.is_accurate for row in report.rows)
    assert report.rows[0].is_accurate
    assert report.rival(report.rows[0]).is_accurate


@pytest.mark.parametrize("shape", [(300, 6), (6, 300)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_methods_are_judged_by_the_contract(shape, dtype):
    x = np.random.default_rng(0).normal(size=shape).astype(dtype)
    x[:, :2] *= 1e6
    _, values, components = np.linalg.svd(centred(x), full_matrices=False)
    values, components = values[:5], components[:5]
    tol = 1e-4 if dtype == "float32" else 1e-8
    allowed = tol / 2 * values + floors(components, column_norms(x), values[0], 6, dtype)
    reference = dense_reference(x, 5, dtype)
    for errors in np.diag(allowed):
        assert reference.accepts((values + 0.9 * errors) ** 2 / (len(x) - 1), dtype)
        assert not reference.accepts((values + 1.1 * errors) ** 2 / (len(x) - 1), dtype)


def test_no_peer_is_ruled_out_by_rounding_in_a_constant_column():
    x = everyday().astype(np.float32)
    x[:, 4] = 0
    reference = dense_reference(x, 12, "float32")
    variances = np.linalg.eigvalsh(np.cov(x.T))[::-1]
    assert reference.accepts(np.r_[variances[:11], 1e-7], "float32")
    assert not reference.accepts(np.r_[variances[:10], 1e-7, 0], "float32")


def test_asking_for_a_gpu_and_getting_none_fails(request):
    if not all(map(backends.why_missing, backends.GPU)):
        pytest.skip("there is a GPU")
    assert main(["--gpu", "--small"]) == 1
    command = [sys.executable, "-m", "pytest", "--gpu", "--collect-only"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=request.config.rootpath)
    assert result.returncode != 0
    assert "found no GPU" in result.stderr


def test_jitter_is_seeded_and_stays_near():
    for workload in bench.WORKLOADS.values():
        moved = workload.jittered(1)
        assert moved == workload.jittered(1) != workload.jittered(2)
        assert moved.k <= min(moved.shape[-2:])
        np.testing.assert_allclose(moved.shape, workload.shape, rtol=0.25, atol=0.5)
