"""Build hook: check the interpreter, and include the notebooks and manifests in the wheel."""

import os
import sys

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SUPPORTED_PYTHON = (3, 14)


def validate_python_version():
    """Fail before pip resolves dependencies, where a missing wheel starts a source build."""
    actual = sys.version_info[:2]
    is_allowed = actual > SUPPORTED_PYTHON and os.environ.get("EGOKIT_ALLOW_NEWER_PYTHON")
    if actual == SUPPORTED_PYTHON or is_allowed:
        return
    expected = "{}.{}".format(*SUPPORTED_PYTHON)
    message = (
        f"egokit needs Python {expected}, and this is Python {actual[0]}.{actual[1]}. Create an "
        f"environment with `python{expected} -m venv .venv`, or run `make study`, which does so."
    )
    if actual > SUPPORTED_PYTHON:
        message += (
            " h5py has no wheel for newer versions yet. If you can install it another way, set "
            "EGOKIT_ALLOW_NEWER_PYTHON=1."
        )
    raise SystemExit(message)


class PackageDataHook(BuildHookInterface):
    def initialize(self, version, build_data):
        if self.target_name != "wheel":
            return
        validate_python_version()
        if version != "editable":  # An editable install reads them from the checkout.
            for directory in ("notebooks", "data_manifests"):
                build_data["force_include"][directory] = f"egokit/{directory}"
