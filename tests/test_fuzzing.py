import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="The memory limit requires Linux")
def test_mutated_files_are_parsed_or_rejected_within_resource_limits(reach_run, tmp_path):
    command = [sys.executable, Path(__file__).with_name("fuzzing.py"), reach_run, tmp_path, "40", "0"]
    assert subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout == "21 files, 0 faults\n"
