"""Random weights with the names and shapes of the released checkpoints, at any size.

The defaults are the real sizes. The tests use small ones.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

Shapes = dict[str, tuple[int, ...]]
LANGUAGE = "lang_encoder.transformer"
WORDS = "so now we cut stir pour rinse the a red green onion pan bowl egg into on and then".split()


@dataclass(frozen=True)
class Sizes:
    dim: int = 2048  # Of the language model.
    layers: int = 24
    heads: int = 16
    vocabulary: int = 50432
    vision_dim: int = 1024
    vision_layers: int = 24
    image_size: int = 224
    resampler_layers: int = 6
    latents: int = 64
    inner_dim: int = 512  # Of the resampler's attention and of cross-attention.
    feature_dim: int = 768  # Of the two video encoders.


# With six heads, transformers' MPT would compute other ALiBi slopes than the authors' does.
SMALL_SIZES = Sizes(
    dim=72,
    layers=2,
    heads=6,
    vocabulary=384,
    vision_dim=64,
    vision_layers=2,
    image_size=42,
    resampler_layers=3,
    latents=5,
    inner_dim=128,
    feature_dim=24,
)


def make_norm_shapes(dim: int, *names: str) -> Shapes:
    return {f"{name}.{part}": (dim,) for name in names for part in ("weight", "bias")}


def make_linear_shapes(name: str, input_dim: int, output_dim: int) -> Shapes:
    return {f"{name}.weight": (output_dim, input_dim), f"{name}.bias": (output_dim,)}


def add_prefix(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def repeat_layer(prefix: str, layers: int, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{n}.{name}": shape for n in range(layers) for name, shape in shapes.items()}


def make_feed_forward_shapes(dim: int) -> Shapes:
    weights = {"1.weight": (4 * dim, dim), "3.weight": (dim, 4 * dim)}
    return add_prefix("feed_forward", make_norm_shapes(dim, "0") | weights)


def make_fine_tuned_shapes(sizes: Sizes) -> Shapes:
    def make_attention_shapes(dim: int) -> Shapes:
        return {
            "to_q.weight": (sizes.inner_dim, dim),
            "to_kv.weight": (2 * sizes.inner_dim, sizes.vision_dim),
            "to_out.weight": (dim, sizes.inner_dim),
        }

    text, vision = sizes.dim, sizes.vision_dim
    gated = {"attn_gate": (1,), "ff_gate": (1,)} | make_feed_forward_shapes(text)
    gated |= add_prefix("attn", make_norm_shapes(text, "norm") | make_attention_shapes(text))
    resampler = make_norm_shapes(vision, "norm_media", "norm_latents") | make_attention_shapes(
        vision
    )
    return {
        f"{LANGUAGE}.wte.weight": (sizes.vocabulary, text),
        **repeat_layer(
            f"{LANGUAGE}.blocks", sizes.layers, add_prefix("gated_cross_attn_layer", gated)
        ),
        "perceiver.latents": (sizes.latents, vision),
        "perceiver.frame_embs": (32, vision),
        **repeat_layer(
            "perceiver.layers", sizes.resampler_layers, resampler | make_feed_forward_shapes(vision)
        ),
        **make_norm_shapes(vision, "perceiver.norm"),
    }


def make_frozen_shapes(sizes: Sizes) -> Shapes:
    text, vision = sizes.dim, sizes.vision_dim
    decoder = {f"{name}.weight": (text,) for name in ("ln_1", "ln_2", "attn.q_ln", "attn.k_ln")}
    decoder |= {
        "attn.Wqkv.weight": (3 * text, text),
        "attn.out_proj.weight": (text, text),
        "mlp.mlp_up.weight": (4 * text, text),
        "mlp.mlp_down.weight": (text, 4 * text),
    }
    layer = make_norm_shapes(vision, "layer_norm1", "layer_norm2")
    layer |= make_linear_shapes("mlp.fc1", vision, 4 * vision) | make_linear_shapes(
        "mlp.fc2", 4 * vision, vision
    )
    for name in ("q", "k", "v", "out"):
        layer |= make_linear_shapes(f"self_attn.{name}_proj", vision, vision)
    tower = {
        "embeddings.class_embedding": (vision,),
        "embeddings.patch_embedding.weight": (vision, 3, 14, 14),
        "embeddings.position_embedding.weight": ((sizes.image_size // 14) ** 2 + 1, vision),
        **make_norm_shapes(vision, "pre_layrnorm", "post_layernorm"),
        **repeat_layer("encoder.layers", sizes.vision_layers, layer),
    }
    return {
        **repeat_layer(f"{LANGUAGE}.blocks", sizes.layers, add_prefix("decoder_layer", decoder)),
        f"{LANGUAGE}.ln_f.weight": (text,),
        **add_prefix("vision_encoder.vision_model", tower),
    }


def make_base_shapes(sizes: Sizes) -> Shapes:
    shapes = make_fine_tuned_shapes(sizes) | make_frozen_shapes(sizes)
    del shapes["perceiver.frame_embs"]
    return shapes


def make_config(sizes: Sizes) -> dict:
    text = {"d_model": sizes.dim, "n_heads": sizes.heads, "n_layers": sizes.layers}
    vision = {
        "hidden_size": sizes.vision_dim,
        "intermediate_size": 4 * sizes.vision_dim,
        "num_hidden_layers": sizes.vision_layers,
        "num_attention_heads": 16,
        "image_size": sizes.image_size,
        "patch_size": 14,
    }
    text |= {"model_type": "mosaic_gpt", "max_seq_len": 2048}
    return {"model_type": "otter", "text_config": text, "vision_config": vision}


def make_ego_encoder_shapes(sizes: Sizes) -> Shapes:
    dim = sizes.vision_dim
    block = make_norm_shapes(dim, "norm1", "norm2") | make_linear_shapes("attn.proj", dim, dim)
    block |= make_linear_shapes("mlp.fc1", dim, 4 * dim) | make_linear_shapes(
        "mlp.fc2", 4 * dim, dim
    )
    block |= {
        "attn.qkv.weight": (3 * dim, dim),
        "attn.q_bias": (dim,),
        "attn.v_bias": (dim,),
    }
    return {
        "image_projection": (dim, sizes.feature_dim),
        "visual.patch_embed.proj.weight": (dim, 3, 2, 16, 16),
        "visual.patch_embed.proj.bias": (dim,),
        **repeat_layer("visual.blocks", sizes.vision_layers, block),
        **make_norm_shapes(dim, "visual.norm"),
    }


def make_exo_encoder_shapes(sizes: Sizes) -> Shapes:
    dim = sizes.vision_dim
    block = make_norm_shapes(dim, "ln_1", "ln_2") | make_linear_shapes("attn.out_proj", dim, dim)
    block |= make_linear_shapes("mlp.c_fc", dim, 4 * dim) | make_linear_shapes(
        "mlp.c_proj", 4 * dim, dim
    )
    block |= {"attn.in_proj_weight": (3 * dim, dim), "attn.in_proj_bias": (3 * dim,)}
    transformer = {
        "temporal_cls_token": (1, 1, dim),
        "balance": (dim,),
        **repeat_layer("resblocks", max(4, sizes.vision_layers), block),
        **repeat_layer("dpe", 4, {"weight": (dim, 1, 3, 3, 3), "bias": (dim,)}),
        **repeat_layer("dec", 4, block | make_norm_shapes(dim, "ln_3")),
    }
    return {
        "clip.visual_proj": (dim, sizes.feature_dim),
        "clip.visual.class_embedding": (dim,),
        "clip.visual.positional_embedding": (257, dim),
        "clip.visual.conv1.weight": (dim, 3, 1, 14, 14),
        **make_norm_shapes(dim, "clip.visual.ln_pre", "clip.visual_ln_post"),
        **add_prefix("clip.visual.transformer", transformer),
    }


ENCODER_SHAPES = {"ego": make_ego_encoder_shapes, "exo": make_exo_encoder_shapes}


def make_tensors(shapes: Shapes, seed: int = 0, device: str = "cpu") -> dict[str, torch.Tensor]:
    """Scaled so that each layer preserves its input's variance, and the gates are open."""
    generator, tensors = torch.Generator(device).manual_seed(seed), {}
    for name, shape in shapes.items():
        values = torch.randn(shape, generator=generator, device=device)
        if len(shape) > 1:
            tensors[name] = values.mul_(values[0].numel() ** -0.5)
        elif name.endswith(("weight", "gate")):
            tensors[name] = 1 + 0.1 * values
        else:
            tensors[name] = 0.1 * values
    return tensors


def train_tokenizer() -> Tokenizer:
    """Like GPT-NeoX's, it gives each word of a prompt one token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|endoftext|>", "<|padding|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = ["User:Describe the main action in the video. GPT:", " ".join(WORDS * 2), *WORDS]
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def write_captioner(directory: Path, sizes: Sizes) -> Path:
    """Write the base model in two shards, the tokenizer and a checkpoint. Return the last path."""
    base_directory, tokenizer_directory = (
        directory / "OTTER-MPT1B-RPJama-Init",
        directory / "gpt-neox-20b",
    )
    base_directory.mkdir(parents=True)
    tokenizer_directory.mkdir()
    train_tokenizer().save(str(tokenizer_directory / "tokenizer.json"))
    (base_directory / "config.json").write_text(json.dumps(make_config(sizes)))
    shapes, weight_map = list(make_base_shapes(sizes).items()), {}
    for number, shard in enumerate([shapes[::2], shapes[1::2]], 1):
        name = f"pytorch_model-{number:05}-of-00002.bin"
        torch.save(make_tensors(dict(shard), number), base_directory / name)
        weight_map |= dict.fromkeys(dict(shard), name)
    (base_directory / "pytorch_model.bin.index.json").write_text(
        json.dumps({"weight_map": weight_map})
    )
    checkpoint = directory / "egoinstructor_captioner_4shot.pt"
    torch.save(make_tensors(make_fine_tuned_shapes(sizes)), checkpoint)
    return checkpoint
