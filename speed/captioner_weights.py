"""A trainable captioner on a Llama model with random weights, at any size, without a download."""

from unittest.mock import patch

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from egokit.models.captioner.network import Captioner
from egokit.models.captioner.settings import Architecture
from egokit.models.protocols import FeatureSpec
from egokit.utils import hub

SMOLLM2_SIZES = {  # HuggingFaceTB/SmolLM2-1.7B
    "vocab_size": 49152,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
}
SMALL_SIZES = {
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
SMALL_ARCHITECTURE = Architecture(width=16, resampler_layers=1, queries=3, heads=2, expansion=1)
FEATURE_DIM = 768


def build_captioner(sizes: dict, architecture: Architecture, device: torch.device) -> Captioner:
    """Its gates are open, and its tokens are the words "0", "1" and so on."""
    vocabulary = {str(index): index for index in range(sizes["vocab_size"])}
    backend = Tokenizer(models.WordLevel(vocabulary, "0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    expects = dict.fromkeys(("ego", "exo"), FeatureSpec(FEATURE_DIM))
    torch.manual_seed(0)
    with device:
        language_model = LlamaForCausalLM(LlamaConfig(**sizes, eos_token_id=None))
        with patch.object(hub, "load_pretrained", side_effect=[tokenizer, language_model]):
            captioner = Captioner(architecture, expects, "").requires_grad_(False).eval()
    for block in captioner.blocks:
        block.gates.fill_(0.03)
    return captioner
