"""Runs a program in a new interpreter, for what can be seen only once in a process."""

import os
import subprocess
import sys
from pathlib import Path


def run_python(program, **environment):
    folders = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)} | environment
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, f"exit status {result.returncode}\n{result.stderr[-3000:]}"
