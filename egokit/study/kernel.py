"""The Jupyter kernel that a run starts. It records the notebook's outputs after every cell."""

import os
import sys
import threading
from pathlib import Path

from ipykernel.kernelapp import IPKernelApp
from tqdm import tqdm

from egokit.study import section
from egokit.study.run_directory import RUN_DIRECTORY_VARIABLE, RunDirectory


def main(notebook_name: str, *options: str) -> None:
    # tqdm's default lock is a semaphore, which is reported as leaked when the kernel is stopped.
    tqdm.set_lock(threading.RLock())
    app = IPKernelApp.instance()
    app.initialize(list(options))
    directory = RunDirectory(Path(os.environ[RUN_DIRECTORY_VARIABLE]))
    current = section.current = section.Section(directory, directory.load_record(notebook_name))
    assert app.shell, "`initialize` creates the shell."
    app.shell.events.register("post_run_cell", lambda result: current.save())
    app.start()


if __name__ == "__main__":
    main(*sys.argv[1:])
