"""Exported files, and the runtime that loads them."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import deftly
import deftly_runtime
from deftly.cli.main import run as run_command
from deftly.errors import DeftlyError, InputError
from deftly.inference.engine import PolicyEngine
from toys import TINY_OPTIONS, generate_bandit_episodes, generate_reach_episodes

HISTORY = {"state": np.random.default_rng(0).uniform(-0.8, 0.8, (5, 1, 4)).repeat(2, 1).astype(np.float32)}


def test_plain_onnxruntime_session_matches_predict(reach_run, tmp_path):
    options = {"sampler": "ddpm", "sampling_steps": 30}  # so many that the backbone is traced once, and copied
    result = deftly.export(reach_run, tmp_path / "a.onnx", **options)
    noise = np.random.default_rng(1).standard_normal((31, 5, 8, 2), np.float32)
    expected = deftly.load(reach_run, compiled=False, **options).predict(HISTORY, noise)
    session = onnxruntime.InferenceSession(result.path)
    np.testing.assert_allclose(session.run(None, HISTORY | {"noise": noise})[0], expected, atol=1e-4)
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["deftly"])
    assert metadata["rate"] == 20
    assert metadata["actions"][0].items() >= {"unit": "m", "kind": "position"}.items()
    assert result.max_error < 1e-4
    assert str(reach_run).encode() not in (tmp_path / "a.onnx").read_bytes()


def test_runtime_imports_only_numpy_and_onnxruntime(reach_file):
    program = (
        "import sys, deftly_runtime as r; c = r.Controller(r.load(sys.argv[1])); c.step({'state': [0, 0, 0.5, 0.5]});"
        "print(*{name.partition('.')[0] for name in sys.modules})"
    )
    modules = set(subprocess.check_output([sys.executable, "-c", program, reach_file], text=True).split())
    assert "onnxruntime" in modules
    assert not modules & {"torch", "deftly", "onnx", "msgspec", "websockets"}


def test_graph_that_differs_from_the_policy_is_not_written(reach_run, tmp_path, monkeypatch):
    predict_chunk = PolicyEngine.predict_chunk
    monkeypatch.setattr(PolicyEngine, "predict_chunk", lambda self, inputs: predict_chunk(self, inputs) + 0.01)
    path = tmp_path / "a.onnx"
    path.write_text("previous export")
    with pytest.raises(DeftlyError, match="Nothing was written"):
        deftly.export(reach_run, path, sampling_steps=1)
    assert path.read_text() == "previous export"
    with pytest.raises(InputError, match="cannot be loaded"):
        deftly_runtime.load(path)


def test_int8_is_smaller_and_reports_its_error(tmp_path, quickly):
    deftly.train(generate_reach_episodes(), tmp_path / "run", **TINY_OPTIONS | {"width": 128, "sampler": "euler"})
    result = deftly.export(tmp_path / "run", tmp_path / "a.onnx", precision="int8")
    noise = np.ones((5, 8, 2))
    expected = deftly.load(tmp_path / "run").predict(HISTORY, noise)
    assert 0.2 < np.abs(deftly.load(result.path).predict(HISTORY, noise) - expected).mean() / result.mean_error < 5
    assert result.bytes < 0.5 * (tmp_path / "run/weights.safetensors").stat().st_size


def test_both_engines_break_candidate_ties_under_a_prefix_identically(tmp_path, quickly):
    options = {"horizon": 4, "n_executed": 1, "width": 16, "steps": 30, "batch_size": 32, "sampling_steps": 1}
    deftly.train(generate_bandit_episodes(40), tmp_path / "run", algorithm="idql", **options)
    assert deftly.export(tmp_path / "run", tmp_path / "a.onnx", prefix=True).max_error < 1e-3


def test_export_records_and_prints_the_scaled_limits(reach_run, tmp_path, capsys):
    path = tmp_path / "a.onnx"
    options = ["--speed-scale", "0.5", "--rate", "40", "--sampling-steps", "1"]
    assert run_command(["export", str(reach_run), "--out", str(path), *options]) == 0
    guard = deftly_runtime.load(path).guard
    assert guard.spec.rate == 40
    assert guard.step == pytest.approx(deftly.Guard(deftly.load(reach_run)).step / 4)
    assert str(guard) in capsys.readouterr().out


def test_stored_graph_is_exported_only_for_its_own_n_executed_and_an_absent_provider_is_refused(reach_run, tmp_path):
    path = tmp_path / "policy.onnx"
    for n_executed in (deftly.load(reach_run).spec.n_executed, 1):
        deftly.export(reach_run, path, n_executed=n_executed)
        assert onnx.load(path).graph.output[0].type.tensor_type.shape.dim[1].dim_value == n_executed
    with pytest.raises(deftly.InputError, match="TensorrtExecutionProvider"):
        deftly.load(path, device="tensorrt")
