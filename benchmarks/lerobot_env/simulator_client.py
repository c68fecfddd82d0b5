"""The client of benchmarks/so101/simulator_process.py. Runs in LeRobot's environment."""

import io
import json
import subprocess
from pathlib import Path

import numpy as np

CAMERAS = ("front", "wrist")


class SimulatorClient:
    """`python` is the interpreter of deftly's environment, and `seed` that of `deftly eval`."""

    def __init__(self, python, env, seed):
        command = [python, "-m", "benchmarks.so101.simulator_process", env, str(seed)]
        root = Path(__file__).parents[2]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=root)

    def send_request(self, slot=0, render=True, **request):
        """Reset the environment `slot` to `episode=INDEX`, or step it with `action=LIST`."""
        self.process.stdin.write(json.dumps({"slot": slot, "render": render} | request).encode() + b"\n")
        self.process.stdin.flush()
        size = int.from_bytes(self.process.stdout.read(8))
        return dict(np.load(io.BytesIO(self.process.stdout.read(size))))
