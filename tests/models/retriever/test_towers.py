import pytest
import torch

from egokit.models.retriever.towers import Blocks


@pytest.mark.parametrize("length", [1, 7])
@pytest.mark.parametrize("causal", [False, True])
def test_blocks_match_torch_layers(causal, length):
    torch.manual_seed(0)
    blocks, inputs = Blocks(32, 2, 4).eval(), torch.randn(5, length, 32)
    mask = torch.nn.Transformer.generate_square_subsequent_mask(length) if causal else None
    expected = inputs
    for layer in blocks.layers:
        expected = layer(expected, mask)
    torch.testing.assert_close(blocks(inputs, causal), blocks.norm(expected), atol=1e-5, rtol=0)
