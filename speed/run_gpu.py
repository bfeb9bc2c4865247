"""Run every GPU test and GPU timing, and write the results to one JSON file.

It needs no download: the weights are random, and the videos are generated. Each module in `gpu/`
defines `measure(is_small)`, and runs in a process of its own so that it has the whole GPU memory.
"""

import argparse
import json
import os
import platform
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
JOB_PATHS = {path.stem: path for path in sorted(ROOT.glob("speed/gpu/*.py"))}


def run_step(name: str, is_small: bool, directory: Path) -> dict:
    """Run the tests or one timing job in a subprocess, with an empty cache."""
    output_path = directory / f"{name}.json"
    if name == "tests":
        arguments = ["-m", "pytest", "--noconftest", "-q", "--tb=short", "tests/gpu"]
    else:
        arguments = [__file__, name, "--worker", "--out", str(output_path), *["--small"] * is_small]
    environment = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "EGOKIT_CACHE": str(directory / name),
        "TQDM_DISABLE": "1",
    }
    start = time.perf_counter()
    process = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=os.environ | environment)
    return {
        "name": name,
        "passed": process.returncode == 0,
        "seconds": round(time.perf_counter() - start, 1),
        "timings": json.loads(output_path.read_text()) if output_path.exists() else [],
    }


def format_timing(timing: dict) -> str:
    text = f"{timing['job']}: {timing['seconds']:.4g} s"
    if peer_seconds := timing.get("peer_seconds"):
        text += f", {peer_seconds / timing['seconds']:.2f}x {timing['peer']} ({peer_seconds:.4g} s)"
    return "; ".join(filter(None, [text, timing.get("agreement"), timing.get("note")]))


def main() -> None:
    step_names = ["tests", *JOB_PATHS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"Default: all of {', '.join(step_names)}.")
    parser.add_argument("--small", action="store_true", help="Use sizes that suit a CPU.")
    parser.add_argument("--out", type=Path, default=ROOT / "runs/gpu.json")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown_names := set(arguments.steps) - set(step_names):
        parser.error(f"Unknown step {unknown_names.pop()!r}.")
    if arguments.worker:
        measure = runpy.run_path(str(JOB_PATHS[arguments.steps[0]]))["measure"]
        arguments.out.write_text(json.dumps(measure(arguments.small)))
        return
    if not (arguments.small or torch.cuda.is_available()):
        parser.error("torch finds no CUDA GPU. Add --small to run the same code on the CPU.")
    results = {
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
        "cpu_count": os.cpu_count(),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "steps": [],
    }
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        for name in arguments.steps or step_names:
            step = run_step(name, arguments.small, Path(directory))
            results["steps"].append(step)
            arguments.out.write_text(json.dumps(results, indent=1))
            print(f"{name} {'passed' if step['passed'] else 'FAILED'} in {step['seconds']} s")
            print(*map(format_timing, step["timings"]), sep="\n", flush=True)
    print(arguments.out)
    sys.exit(not all(step["passed"] for step in results["steps"]))


if __name__ == "__main__":
    main()
