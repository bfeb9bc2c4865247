import shutil

import pytest

import egokit
from egokit.study import spec
from egokit.utils.errors import InputError


@pytest.fixture
def copied_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(spec, "_copied_studies", {})
    return egokit.copy_notebooks(tmp_path / "copy")


@pytest.mark.parametrize("subdirectory", [".", "ablations", "mine/drafts"])
def test_setup_makes_study_name_mean_copied_file(copied_directory, monkeypatch, subdirectory):
    path = copied_directory / "studies/demo.yaml"
    path.write_text(path.read_text().replace("seeds: [0, 1, 2]", "seeds: [7]"))
    (copied_directory / subdirectory).mkdir(parents=True, exist_ok=True)
    monkeypatch.chdir(copied_directory / subdirectory)
    assert egokit.Study("demo").spec.seeds == [0, 1, 2]
    egokit.setup()
    assert egokit.Study("demo").spec.seeds == [7]


@pytest.mark.parametrize("name", ["paper", "cooking"])
def test_copied_study_uses_default_data_directory(copied_directory, tmp_path, monkeypatch, name):
    path = copied_directory / f"studies/{name}.yaml"
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("EGOKIT_DATA", raising=False)
    assert egokit.Study(path).root.path == tmp_path / "data"
    monkeypatch.setenv("EGOKIT_DATA", str(tmp_path / "elsewhere"))
    for copy in (path, shutil.copy(path, copied_directory / "renamed.yaml")):
        assert egokit.Study(copy).root.path == tmp_path / "elsewhere"


def test_study_beside_its_data_ignores_environment(own_study, tmp_path, monkeypatch):
    monkeypatch.setenv("EGOKIT_DATA", str(tmp_path / "elsewhere"))
    assert egokit.Study(own_study()).root.path == tmp_path


@pytest.mark.parametrize("name", ["demo", "paper", "cooking"])
def test_dumped_spec_loads_again(tmp_path, name):
    study = egokit.Study(name, settings={"retriever.epochs": 3, "seeds": [4]})
    (path := tmp_path / "resolved.yaml").write_text(study.dump_spec())
    assert egokit.Study(path).spec == study.spec


def test_overrides_do_not_modify_their_input():
    values = {"retriever": {"epochs": 1, "rate": 2}}
    overridden = spec.apply_overrides(values, {"retriever.epochs": 3})
    assert overridden == {"retriever": {"epochs": 3, "rate": 2}}
    assert values["retriever"]["epochs"] == 1


def test_score_names_working_directory_for_missing_file(own_study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=f"typo.npy is not a file in .*{tmp_path.name}"):
        egokit.Study(own_study()).score("mine", "typo.npy", "mine")
