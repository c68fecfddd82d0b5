import json
import shlex
import shutil
from dataclasses import replace

import deftly
from browser import render_page_text
from deftly.cli.main import run as run_command
from deftly.evaluation.comparison import select_recommended_index
from deftly_runtime.trials import wilson_interval
from toys import REACH_ENV


def test_compare_recommends_options_that_configure_applies(reach_run, tmp_path, capfd, monkeypatch):
    run = shutil.copytree(reach_run, tmp_path / "my run")
    arguments = ["compare", str(run), "--env", REACH_ENV, "--episodes", "10", "--workers", "1", "--json"]
    assert run_command([*arguments, "--samplers", "euler", "langevin"]) == 2
    assert "Evaluating" not in capfd.readouterr().err
    with monkeypatch.context() as patch:
        patch.setattr("deftly.policies.config.DiffusionPolicyConfig.is_compilable", False)
        assert run_command([*arguments, "--samplers", "euler", "dpm++", "--sampling-steps", "1", "2"]) == 0
    comparison = json.loads(capfd.readouterr().out)
    variants = [(result["options"]["sampler"], result["options"]["sampling_steps"]) for result in comparison["results"]]
    assert variants == [("dpm++", 2), ("euler", 1), ("euler", 2), ("dpm++", 1)]
    assert f"Samplers on {REACH_ENV}" in render_page_text(run / "report.html")

    assert run_command([*shlex.split(comparison["command"])[1:], "--noise-scale", "0.9"]) == 0
    assert deftly.configure(run).items() >= (comparison["recommendation"] | {"noise_scale": 0.9}).items()
    assert len(list(run.glob("compiled/*"))) == 1
    assert (run / "weights.safetensors").read_bytes() == (reach_run / "weights.safetensors").read_bytes()


def test_recommendation_is_the_fastest_result_near_the_best(reach_run):
    template = deftly.evaluate(reach_run, REACH_ENV, episodes=1, report=False)
    results = [
        replace(
            template, success_rate=count / 200, success_interval=wilson_interval(count, 200), latency_ms={"p50": ms}
        )
        for count, ms in [(182, 8.0), (179, 2.0), (180, 2.1), (150, 1.0)]
    ]
    assert select_recommended_index(results) == 2
