import os
import runpy
import subprocess
import sys
import tomllib
from importlib import metadata

import nbformat
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from egokit.utils import dependencies, storage
from egokit.utils.errors import UnsupportedError

ROOT = storage.PACKAGE.parent


@pytest.mark.slow
@pytest.mark.network
def test_a_wheel_runs_a_study_and_its_edited_notebook_outside_the_checkout(tmp_path):
    def run_python(*arguments):
        env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True)

    run_python("-m", "pip", "install", "--no-deps", "--target", "site", storage.PACKAGE.parent)
    data_path = run_python(
        "-c", "from egokit.utils.storage import *; print(get_package_data('data_manifests'))"
    )
    assert data_path.strip() == str(tmp_path / "site/egokit/data_manifests")
    run_python("-m", "egokit", "notebooks", "mine")
    assert len(list(tmp_path.glob("mine/lessons/*.ipynb"))) == 6
    assert (tmp_path / "mine/start.ipynb").is_file()
    notebook = nbformat.read(path := tmp_path / "mine/benchmarks/summmcq.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell("study.show('mine', 'Edited by me.')"))
    nbformat.write(notebook, path)
    only = ["--only=summmcq", "--set=models={ridge: null}"]
    report = run_python("-m", "egokit", "run", "mine/studies/demo.yaml", *only)
    assert "Edited by me." in (tmp_path / report.strip()).read_text()


def test_dependencies_have_lower_bounds_and_the_constraints_pin_each():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [line.partition(";")[0].split("==") for line in lines if not line.startswith("#")]
    exact = {canonicalize_name(name): version for name, version in pins}
    extras = [line for extra in project["optional-dependencies"].values() for line in extra]
    for requirement in map(Requirement, project["dependencies"] + extras):
        if requirement.name in (project["name"], "faiss-gpu"):  # Not in the CPU environment.
            continue
        assert {specifier.operator for specifier in requirement.specifier} <= {">="}
        assert exact[canonicalize_name(requirement.name)] in requirement.specifier


def test_missing_optional_library_error_names_install_command():
    with pytest.raises(UnsupportedError, match=r"not installed.*pip install absent-library"):
        dependencies.require_library("absent-library", "This model")


def test_version_option_prints_package_version(cli):
    assert cli("--version").stdout == f"egokit {metadata.version('ego-instructor-eval')}\n"


@pytest.mark.parametrize("version", [(3, 12, 0), (3, 15, 0)])
def test_build_hook_rejects_unsupported_python(monkeypatch, version):
    validate = runpy.run_path(ROOT / "hatch_build.py")["validate_python_version"]
    validate()
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"needs Python 3\.14"):
        patch.setattr(sys, "version_info", version)
        validate()
