"""Peers that need venvs of their own: gymnax and rejax want different versions, and SBX fails beside TensorFlow."""

import os
import subprocess
import sys
import venv
from pathlib import Path

PEERS = {
    "gymnax": ["gymnax==1.1.*"],
    "rejax": ["rejax==0.1.3", "gymnax<1"],
    "sbx": ["torch==2.13.0", "sbx-rl==0.28.*", "gymnasium[mujoco]"],
    "rltools": ["rltools[mkl]==2.2.*", "gymnasium"],
}


def python_with(peer: str) -> Path:
    """Each is installed once, under ~/.cache."""
    folder = Path.home() / ".cache" / "nbrollout-benchmarks" / peer
    python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    if not (folder / "ready").exists():
        venv.create(folder, with_pip=True, clear=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *PEERS[peer]], check=True, stdout=sys.stderr)
        (folder / "ready").touch()
    return python
