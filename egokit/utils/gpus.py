"""GPU discovery through `nvidia-smi`, which avoids importing torch and creating a CUDA context."""

import os
import subprocess
import sys
from shutil import which

DEVICE_PROBE = "from egokit.utils.devices import get_device; print(get_device().type)"


def list_visible_gpus() -> list[str]:
    """Return the visible GPUs, as values for `CUDA_VISIBLE_DEVICES`."""
    if not which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        return []
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None:
        return result.stdout.split()
    return [name for name in visible_devices.split(",") if name not in ("", "-1")]


def list_usable_gpus() -> list[str]:
    """Return the visible GPUs if torch can use them. Otherwise the probe logs the cause."""
    if not (visible_gpus := list_visible_gpus()):
        return []
    probe = subprocess.run([sys.executable, "-c", DEVICE_PROBE], stdout=subprocess.PIPE, text=True)
    return visible_gpus if "cuda" in probe.stdout else []
