"""Runs a command over the pretend CUDA driver: python pretend_gpu.py COMMAND [ARG...]"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from opscope.capture.devices import cuda, tracker


def build(folder):
    """Gives the environment variables that put the driver in the real one's place."""
    source, driver = Path(__file__).with_suffix(".c"), Path(folder, "libcuda.so.1")
    headers = [f"-I{include}" for include in (*cuda._header_folders(), tracker.FOLDER)]
    flags = "-shared", "-fPIC", "-w", f"-Wl,-soname,{driver.name}"
    subprocess.run(["cc", *flags, *headers, source, "-o", driver], check=True)
    Path(folder, "libnvidia-ml.so.1").symlink_to(driver)
    return {"LD_PRELOAD": str(driver), "LD_LIBRARY_PATH": str(folder)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(subprocess.run(sys.argv[1:], env=os.environ | build(folder)).returncode)
