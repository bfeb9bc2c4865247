import pytest

from egokit.models.pretrained.hub_encoder import HubEncoder


@pytest.fixture
def encoded(monkeypatch):
    """Record (video stem, seconds) for each request that a pretrained encoder encodes."""
    calls, encode_request = [], HubEncoder._encode_request

    def record_request(self, request, readers):
        calls.append((request.video.path.stem, request.seconds.tolist()))
        return encode_request(self, request, readers)

    monkeypatch.setattr(HubEncoder, "_encode_request", record_request)
    return calls
