import subprocess
import sys
from functools import partial

import pytest
import torch

from egokit.utils.errors import InputError
from egokit.utils.plugins import format_plugin, is_plugin, load_plugin

SOURCE = """
import dataclasses, functools
import numpy as np
import {helper}

SCALE = 2

@functools.cache
def compute_offset(value):
    return value + 1

@dataclasses.dataclass
class Selector:
    weight: float = 0.5

    def select(self, values):
        from {helper}_lazy import LIMIT

        if self.weight in {{"a", "b", "c"}}:
            return LIMIT
        return np.asarray([{helper}.transform(compute_offset(v)) * SCALE for v in values])
"""


@pytest.fixture
def plugin_path(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "plugin_helper.py").write_text("def transform(value):\n    return value * 3\n")
    (tmp_path / "plugin_helper_lazy.py").write_text("LIMIT = 7\n")
    (path := tmp_path / "mine.py").write_text(SOURCE.format(helper="plugin_helper"))
    yield path
    unload_helpers()


def unload_helpers():
    for name in ("plugin_helper", "plugin_helper_lazy"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("file_name", "old", "new", "is_changed"),
    [
        ("mine.py", "SCALE = 2", "# A comment.\nUNUSED = 1\nSCALE = 2", False),
        ("mine.py", "SCALE = 2", "SCALE = 3", True),
        ("mine.py", "value + 1", "value - 1", True),
        ("mine.py", "= 0.5", "= 0.6", True),
        ("plugin_helper.py", "* 3", "* 4", True),
        ("plugin_helper_lazy.py", "7", "8", True),
    ],
)
def test_identity_follows_reachable_code(plugin_path, file_name, old, new, is_changed):
    before = load_plugin(f"{plugin_path}:Selector").identity
    path = plugin_path.with_name(file_name)
    path.write_text(path.read_text().replace(old, new))
    unload_helpers()
    assert (load_plugin(f"{plugin_path}:Selector").identity != before) == is_changed


def test_identity_is_equal_in_another_process_and_covers_helper_files(plugin_path):
    plugin = load_plugin(f"{plugin_path}:Selector(weight=1)")
    script = "import sys, egokit.utils.plugins as p; print(p.load_plugin(sys.argv[1]).identity)"
    output = subprocess.check_output([sys.executable, "-c", script, plugin.label], text=True)
    assert output.strip() == plugin.identity != load_plugin(f"{plugin_path}:Selector").identity
    assert {path.stem for path in plugin.files} == {"mine", "plugin_helper", "plugin_helper_lazy"}
    assert plugin.create().weight == 1


class ScaledLoss(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(scale))

    def forward(self, logits):
        return torch.nn.functional.softplus(self.scale * logits).mean()


def make_closure(margin):
    return lambda value: value - margin


@pytest.mark.parametrize("create", [ScaledLoss, make_closure, lambda value: partial(max, value)])
def test_identity_of_object_follows_its_state(create):
    first, same, other = (load_plugin(create(value)).identity for value in (1.0, 1.0, 2.0))
    assert first == same != other


def test_identity_follows_file_that_an_argument_names(plugin_path):
    path, identities = plugin_path.with_name("weights.txt"), set()
    for content in ("1", "22"):
        path.write_text(content)
        identities.add(load_plugin(f"{plugin_path}:Selector", {"weight": str(path)}).identity)
    assert len(identities) == 2


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        (":Selecter", "Did you mean 'Selector'"),
        (":Selector(wieght=1)", "Did you mean 'weight'"),
        (":Selector(1)", "literal keyword arguments"),
        (":Selector(weight=open('x'))", "literal keyword arguments"),
        ("x.py:Selector", "is not a file"),
        ("", "of the form file.py:Name"),
    ],
)
def test_invalid_name_raises(plugin_path, suffix, message):
    with pytest.raises(InputError, match=message):
        load_plugin(f"{plugin_path}{suffix}")


def test_labels_and_detection():
    assert format_plugin(partial(make_closure, margin=0.2)) == "make_closure(margin=0.2)"
    assert format_plugin(ScaledLoss(1.0)) == "ScaledLoss"
    assert all(map(is_plugin, ["a.py:B", "a.b:C(x=1)", make_closure]))
    assert not any(map(is_plugin, ["retrieved", "ids.json", None]))
