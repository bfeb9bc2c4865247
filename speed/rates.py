"""FLOPs and memory per clip, for estimating the cost of training at the paper's size. Needs 16 GB.

python speed/rates.py
"""

from collections.abc import Callable

import torch
from torch.utils.flop_counter import FlopCounterMode

from egokit.models.captioner.network import Captioner
from egokit.models.captioner.settings import CaptionerSettings
from egokit.models.protocols import FeatureSpec
from egokit.models.retriever.network import Retriever
from egokit.models.retriever.settings import RetrieverSettings

TEXT = "the person cuts the onion on the board with a knife"
VIEWS = dict.fromkeys(("ego", "exo"), FeatureSpec(768))


def report_costs(
    name: str, model: torch.nn.Module, clips: int, compute_loss: Callable[[], torch.Tensor]
) -> None:
    activation_bytes = {}

    def record_tensor(tensor: torch.Tensor) -> torch.Tensor:
        activation_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        loss = compute_loss()
    with FlopCounterMode(display=False) as backward:
        loss.backward()
    with FlopCounterMode(display=False) as forward:
        compute_loss()
    weights = list(model.parameters())
    for weight in weights:
        activation_bytes.pop(weight.untyped_storage().data_ptr(), None)
    # AdamW keeps a gradient and two moments for each weight that it trains.
    weight_bytes = sum(weight.nbytes * (1 + 3 * weight.requires_grad) for weight in weights)
    flops = forward.get_total_flops() + backward.get_total_flops()
    print(f"{name}, per clip: {flops / clips / 1e9:.1f} GFLOP,", end=" ")
    print(f"{sum(activation_bytes.values()) / clips / 1e6:.1f} MB.", end=" ")
    print(f"Weights and AdamW: {weight_bytes / 1e9:.1f} GB.")


def measure_retriever(clips: int = 128) -> None:
    model, frames = Retriever(RetrieverSettings(), VIEWS).train(), torch.randn(clips, 4, 768)

    def compute_loss() -> torch.Tensor:
        texts = model.encode_prepared(model.prepare_texts([TEXT] * clips))
        return (model.encode_clips(frames, "ego") @ texts.T).mean()

    report_costs("Retriever", model, clips, compute_loss)


def measure_captioner(clips: int = 2, shots: int = 3) -> None:
    settings = CaptionerSettings()
    model = Captioner(settings, VIEWS, f"{settings.language_model}-Instruct").train()
    (tokens,), frames = model.tokenize([TEXT]), torch.randn(clips * (shots + 1), 4, 768)

    def compute_loss() -> torch.Tensor:
        videos = model.encode_clips(frames, "ego").unflatten(0, (clips, -1))
        sequences = model.build_sequences([[tokens] * shots] * clips, [tokens] * clips)
        hidden = model.compute_hidden_states(sequences, videos)
        return model.compute_logits(hidden[:, -len(tokens) - 1 :]).mean()

    report_costs(f"Captioner with {shots} references", model, clips, compute_loss)


measure_retriever()
measure_captioner()
