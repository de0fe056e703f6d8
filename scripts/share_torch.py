"""Lets the virtual environment of the given interpreter use this interpreter's PyTorch, if it has one.

`venv --system-site-packages` would miss a PyTorch that is itself in a virtual environment.
"""

import importlib.util
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    torch = importlib.util.find_spec("torch")
    if torch is not None and torch.origin is not None:
        query = [sys.argv[1], "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
        packages = Path(subprocess.check_output(query, text=True).strip())
        (packages / "shared_torch.pth").write_text(f"{Path(torch.origin).parents[1]}\n")
        print(f"Using the PyTorch in {Path(torch.origin).parent}")
