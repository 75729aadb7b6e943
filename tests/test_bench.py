"""The benchmark tool. Nothing here depends on how long anything takes."""

import json
import subprocess
import sys

import backends
import numpy as np
import pytest
from oracle import everyday

from anypca import bench
from anypca.bench.__main__ import main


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
    table = tmp_path / "gpu.md"
    assert main(["--gpu", "--small", "--backend", "torch", "--markdown", str(table)]) == 0
    for words in ("bfloat16", "float64", "anypca gram", "cov + eigh"):
        assert words in table.read_text(encoding="utf-8")
    assert "not run" not in table.read_text(encoding="utf-8")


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
