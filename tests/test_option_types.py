import re
import subprocess
import sys

from scripts import write_option_types

PROGRAM = """
import deftly

deftly.train("data", "run", obs="state", points=["state[0:2]"], action_kinds="delta", learning_rate=1)
deftly.train("data", "run", learning_rat=0.1)  # rejected
deftly.train("data", "run", steps="many")  # rejected
deftly.distill("run", "student", stepz=1)  # rejected
deftly.finetune("run", "pusht", "tuned", rounds=1).improved
deftly.finetune("run", data="data", out="tuned", rank=4).loss
deftly.finetune("run", data="data", out="tuned", rank=4).improved  # rejected
"""


def test_generated_module_is_current():
    module_text = write_option_types.MODULE_PATH.read_text(encoding="utf-8")
    assert module_text == write_option_types.generate_module(), "Run make format."


def test_mypy_rejects_only_the_invalid_keywords(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    package_directory = write_option_types.MODULE_PATH.parent
    # Following imports into torch would take a minute, so mypy reads only these modules.
    sources = [package_directory / name for name in ("__init__.pyi", "api.py", "option_types.py")]
    command = [sys.executable, "-m", "mypy", "--follow-imports=skip", "--no-site-packages", "program.py", *sources]
    output = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True).stdout
    error_lines = set(map(int, re.findall(r"^program\.py:(\d+): error", output, re.MULTILINE)))
    assert error_lines == {number for number, line in enumerate(PROGRAM.splitlines(), 1) if "rejected" in line}, output
