"""A software Vulkan device, on which ONNX Runtime's WebGPU provider runs its real shaders without a GPU.

`make software-gpu` installs Mesa's lavapipe into the cache, and the tests use it from then on.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CACHE = Path(os.environ.get("OPSTEP_CACHE", Path.home() / ".cache" / "opstep"))
FOLDER = CACHE / "vulkan"
_PACKAGE = "mesa-lavapipe>=26"  # Debian 12's Mesa is too old for the provider.


def driver():
    return next(FOLDER.glob("share/vulkan/icd.d/lvp_icd.*.json"), None)


def use():
    """Point this process and its children at the device, if it is installed and no other driver is named."""
    if driver() and "VK_ICD_FILENAMES" not in os.environ:
        os.environ["VK_ICD_FILENAMES"] = str(driver())
        os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
        os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())


def install():
    """Returns why the device could not be installed, or None."""
    if driver():
        return None
    if sys.platform != "linux" or shutil.which("micromamba") is None:
        return "The software GPU needs Linux and micromamba."
    command = ["micromamba", "create", "--yes", "--quiet", "--prefix", str(FOLDER), "-c", "conda-forge", _PACKAGE]
    if subprocess.run(command, check=False).returncode or not driver():
        return f"micromamba could not install {_PACKAGE}."
    return None


if __name__ == "__main__":
    sys.exit(install())
