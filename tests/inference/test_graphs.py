"""Compiled graphs: their equivalence to eager torch, and their cache."""

import shutil

import numpy as np
import pytest

import deftly
from deftly.data.cache import GRAPH_SUBDIRECTORY, get_cache_directory
from deftly_runtime.graph import Graph
from toys import TINY_OPTIONS, generate_reach_episodes

HISTORY = {"state": np.random.default_rng(0).uniform(-1, 1, (5, 2, 4))}


@pytest.mark.parametrize("options", [{}, {"sampler": "ddpm", "sampling_steps": 3}])
def test_graph_is_the_default_and_matches_eager_torch(reach_run, options):
    compiled = deftly.load(reach_run, **options)
    eager = deftly.load(reach_run, compiled=False, **options)
    assert isinstance(compiled.engine, Graph)
    rng = np.random.default_rng(0)
    for batch_size in (1, 33):
        history = {"state": rng.uniform(-1, 1, (batch_size, 2, 4))}
        noise = rng.normal(size=(4, batch_size, 8, 2) if options else (batch_size, 8, 2))
        assert compiled.predict(history, noise).shape == (batch_size, 4, 2)
        assert compiled.predict(history, noise) == pytest.approx(eager.predict(history, noise), abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"backbone": "unet", "width": 16, "horizon": 7, "process": "shortcut"},
        {"backbone": "transformer", "depth": 1, "process": "iddpm"},
        {"backbone": "dit", "depth": 1, "process": "edm"},
        {"process": "bridge", "optimizer": "adamw"},
        {"process": "smld", "sampler": "langevin"},
        {"process": "ddpm-linear", "prediction": "noise", "condition_dropout": 0.1, "guidance": 1.5},
        {"process": "regression", "sampling_steps": 1},
    ],
    ids=lambda options: options["process"],
)
@pytest.mark.slow
def test_each_backbone_and_process_compiles(tmp_path, monkeypatch, options):
    monkeypatch.setattr("deftly.evaluation.report.write_report", lambda run: None)
    deftly.train(generate_reach_episodes(5), tmp_path, **TINY_OPTIONS | {"depth": 1, "batch_size": 16} | options)
    compiled = deftly.load(tmp_path, seed=0)
    expected = deftly.load(tmp_path, compiled=False, seed=0).predict(HISTORY)
    assert isinstance(compiled.engine, Graph)
    assert compiled.predict(HISTORY) == pytest.approx(expected, abs=1e-4)


def test_corrupt_graph_is_traced_once_into_the_cache_and_evicted_later(reach_run, tmp_path, monkeypatch):
    def predict_chunks(run, **options):
        return deftly.load(run, seed=0, **options).predict(HISTORY)

    run = shutil.copytree(reach_run, tmp_path / "run")
    next(run.glob("compiled/*.onnx")).write_bytes(b"corrupt")
    expected = predict_chunks(reach_run)
    assert np.array_equal(predict_chunks(run), expected)
    (first_graph,) = (get_cache_directory() / GRAPH_SUBDIRECTORY).iterdir()
    with monkeypatch.context() as patch:
        patch.setattr("torch.onnx.export", None)
        assert np.array_equal(predict_chunks(run), expected)
    monkeypatch.setattr("deftly.inference.graphs.MAX_CACHE_BYTES", 1.5 * first_graph.stat().st_size)
    assert not np.array_equal(predict_chunks(run, sampling_steps=1), expected)
    (remaining_graph,) = first_graph.parent.iterdir()
    assert remaining_graph != first_graph
