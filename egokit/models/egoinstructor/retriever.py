"""Loads the authors' retriever checkpoint into egokit's retriever network."""

from pathlib import Path

import torch

from egokit.datasets.release import ENCODERS
from egokit.io.data_root import DataRoot
from egokit.models.egoinstructor import discovery
from egokit.models.egoinstructor.checkpoints import rename_tensor
from egokit.models.egoinstructor.weights import Weights, read_tensors
from egokit.models.protocols import FeatureSpec
from egokit.models.retriever.network import Retriever
from egokit.models.retriever.settings import Architecture
from egokit.utils.devices import prepare_for_inference
from egokit.utils.errors import InputError
from egokit.utils.precision import resolve_precision

MAX_POSITIONS = 300
PARAMETER_NAMES = {
    r"^visual\.resblocks": "video.blocks.layers",
    r"^visual_ln_final": "video.blocks.norm",
    r"^transformer\.resblocks": "text.blocks.layers",
    r"^ln_final": "text.blocks.norm",
    r"^token_embedding": "text.tokens",
    r"^positional_embedding": "text.positions",
    r"^logit_scale": "log_scale",
    r"^aggregation_projection": "video_projection.weight",
    r"^text_projection": "text_projection.weight",
    r"\.attn\.": ".self_attn.",
    r"\.ln_(\d)": r".norm\1",
    r"mlp\.c_fc": "linear1",
    r"mlp\.c_proj": "linear2",
}


def load_released_retriever(
    path: Path, root: DataRoot | None = None, precision: str | None = None
) -> Retriever:
    """Sizes come from the tensors' shapes, since the stored settings are an unreliable pickle."""
    tensors = read_tensors(path)
    weights = {rename_tensor(name, PARAMETER_NAMES): tensors[name].float() for name in tensors}
    count_layers = Weights(weights, str(path)).count_layers
    try:
        for name in ("video_projection.weight", "text_projection.weight"):
            weights[name] = weights[name].T  # Stored for `x @ W`.
        embedding_dim, feature_dim = weights["video_projection.weight"].shape
        weights["text.positions"] = torch.nn.functional.interpolate(
            weights["text.positions"].T[None], MAX_POSITIONS, mode="linear"
        )[0].T
        architecture = Architecture(
            width=feature_dim,
            layers=count_layers("video.blocks.layers"),
            samples=discovery.RETRIEVER_SAMPLES,
            embedding=embedding_dim,
            text=None,
            text_width=weights["text.positions"].shape[1],
            text_layers=count_layers("text.blocks.layers"),
            text_limit=MAX_POSITIONS,
        )
        expects = {view: FeatureSpec(feature_dim, encoder) for view, encoder in ENCODERS.items()}
        tokenizer = discovery.read_tokenizer(discovery.find_retriever_tokenizer(path, root))
        network = Retriever(architecture, expects, tokenizer)
        # The authors do not normalize features, and neither do the uncalibrated input layers.
        state = network.state_dict()
        state |= {name: weights[name] for name in state if not name.startswith("inputs.")}
        network.load_state_dict(state)
    except (KeyError, RuntimeError) as error:
        raise InputError(f"{path} is not a checkpoint of the authors' retriever: {error}") from None
    network.precision = resolve_precision(precision)
    return prepare_for_inference(network)
