import pytest
import torch

from egokit.utils import devices
from egokit.utils.errors import InputError
from egokit.utils.precision import resolve_precision


def get_operation_precisions():
    backends = torch.backends
    operations = [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul]
    return [operation.fp32_precision for operation in operations]


@pytest.fixture
def restore_fp32_precision():
    original = torch.backends.fp32_precision
    yield
    torch.backends.fp32_precision = original


@pytest.mark.usefixtures("restore_fp32_precision")
@pytest.mark.parametrize(("setting", "next_setting"), [("ieee", "tf32"), ("tf32", "ieee")])
def test_inference_mode_overrides_and_restores_fp32_precision(setting, next_setting):
    torch.backends.fp32_precision = setting
    expected = get_operation_precisions()
    with devices.use_inference_mode():
        assert get_operation_precisions() == ["ieee"] * 3
        assert torch.nn.Conv1d(1, 1, 1)(torch.ones(1, 1, 2)).is_inference()
    assert torch.backends.fp32_precision == setting
    assert get_operation_precisions() == expected
    torch.backends.fp32_precision = next_setting
    assert torch.backends.cuda.matmul.fp32_precision == next_setting


def test_precision_setting_overrides_environment_which_overrides_default(monkeypatch):
    monkeypatch.delenv("EGOKIT_PRECISION", raising=False)
    assert resolve_precision() == "float32"
    monkeypatch.setenv("EGOKIT_PRECISION", "bfloat16")
    assert resolve_precision() == "bfloat16"
    assert resolve_precision("float32") == "float32"
    monkeypatch.setenv("EGOKIT_PRECISION", "half")
    with pytest.raises(InputError, match="EGOKIT_PRECISION 'half'"):
        resolve_precision()


def test_get_device_prefers_mps_to_cpu_unless_overridden(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.get_device().type == "mps"
    monkeypatch.setenv("EGOKIT_DEVICE", "cpu")
    assert devices.get_device().type == "cpu"
    monkeypatch.setenv("EGOKIT_DEVICE", "cuda")
    with pytest.raises(InputError, match="EGOKIT_DEVICE 'cuda'"):
        devices.get_device()


def test_map_batches_halves_batch_size_when_out_of_memory():
    def list_indices(batch):
        if batch.stop - batch.start > 2:
            raise torch.OutOfMemoryError
        return list(range(5))[batch]

    assert list(devices.map_batches(list_indices, 5, 64)) == [[0, 1], [2, 3], [4]]
