"""Writes `0.1.0-wrappers.tar.xz`: a run with a steering actor, and interrupted runs of other algorithms than cloning.

Run it as `write_fixtures.py` is run. Each interrupted run has the weights that finishing it gave, under `finished/`.
"""

import shutil
import tarfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import deftly
from deftly.training import trainer
from toys import BANDIT, bandit, reaching
from write_fixtures import ONE_STEP, SMALL, make_compressible, write_expected_actions

EXACT = {"checkpoint_seconds": 0, "precision": "float32"}
BRIEF = {"steps": 12, "batch_size": 16, **EXACT}
COMMANDS = {
    "keyposes": lambda out: deftly.train(reaching(12), out, propose="keyposes", **SMALL | EXACT),
    "progressive": lambda out: deftly.distill("runs/base", out, data=reaching(12), method="progressive", **BRIEF),
    "full": lambda out: deftly.teach("runs/base", reaching(6, seed=1), out, method="tune", **BRIEF),
}


def write_interrupted_run(name, command):
    save_checkpoint = trainer.save_checkpoint

    def interrupt(path, model, average, optimisers, progress):
        save_checkpoint(path, model, average, optimisers, progress)
        if progress["step"] == 7:
            raise KeyboardInterrupt

    with mock.patch.object(trainer, "save_checkpoint", interrupt), suppress(KeyboardInterrupt):
        command(f"unfinished/{name}")
    command(shutil.copytree(f"unfinished/{name}", f"finished/{name}"))


def main():
    Path("expected").mkdir(exist_ok=True)
    deftly.train(reaching(12), "runs/base", **SMALL | {"sampling_steps": 4})
    for name, command in COMMANDS.items():
        write_interrupted_run(name, command)
    deftly.train(bandit(40), "bandit", relative="none", **ONE_STEP)
    with mock.patch("deftly.rl.online.Check.beats", lambda *_: True):
        options = {"rounds": 5, "episodes": 8, "check_episodes": 8, "workers": 1, "batch_size": 16}
        deftly.finetune("bandit", BANDIT, "runs/steered", method="dsrl", **options)
    make_compressible(Path("runs/steered/weights.safetensors"), 1024)
    write_expected_actions("runs/steered", "steered")
    kept_names = ("run.json", "experience.json", "weights.safetensors", "state.safetensors", "steered.npz")
    with tarfile.open(Path(__file__).resolve().with_name("0.1.0-wrappers.tar.xz"), "w:xz") as file:
        for path in sorted(Path().glob("*/**/*")):
            if path.name in kept_names and path.parts[0] != "bandit":
                file.add(path)


if __name__ == "__main__":
    main()
