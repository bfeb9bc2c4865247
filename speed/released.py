"""The released captioner against a plain version of the authors' loop, on random weights.

    python speed/released.py captions [--depth 2]   Both loops, from video files to captions.
    python speed/released.py memory                 Loads 14 GB of generated files. Linux only.
    python speed/released.py encoders [--depth 24]  The two video encoders, in both precisions.

Layers have their real dimensions. `--depth` reduces the language model and CLIP from 24 layers,
and the resampler in proportion. A GPU is used if there is one.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import av
import numpy as np
import released_weights as generated
import torch
from released_plain import PlainLanguageModel

from egokit.io.video import Video
from egokit.models.egoinstructor.captioner import (
    CaptionRequest,
    Reference,
    ReleasedCaptioner,
    build_prompt_inputs,
)
from egokit.models.egoinstructor.encoders import load_encoder
from egokit.models.egoinstructor.frames import make_benchmark_clip, preprocess_frames
from egokit.models.egoinstructor.otter import load_otter
from egokit.models.egoinstructor.prompts import Example
from egokit.models.egoinstructor.weights import Weights
from egokit.utils.devices import get_device, use_inference_mode

DEVICE, SHOTS, PRECISIONS = get_device(), 4, ("float32", "bfloat16")
# Random weights never end a caption, and 64 tokens would favor a cache. A narration has about 12.
CAPTION_LENGTH = 12


def time_call[T](function: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    with use_inference_mode():
        result = function()
    getattr(torch, DEVICE.type).synchronize()
    return result, time.perf_counter() - start


def write_video(path: Path, rng: np.random.Generator) -> Path:
    """Write 20 s of drifting noise, at the size and frame rate of the authors' chunks."""
    image = rng.integers(256, size=(40, 71, 3), dtype="u1").repeat(8, 0).repeat(8, 1)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, options={"preset": "ultrafast", "g": "60"})
        stream.cctx.height, stream.cctx.width = image.shape[:2]
        for index in range(30 * 20):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(image, index, 1))))
        container.mux(stream.encode())
    return path


def make_requests(directory: Path, count: int) -> list[CaptionRequest]:
    """No clip occurs twice, so the latent cache saves nothing."""
    rng = np.random.default_rng(0)
    ego = Video((write_video(directory / "0000.mp4", rng),), is_chunked=True)
    exo = Video((write_video(directory / "exo.mp4", rng),))

    def make_reference(start: float) -> Reference:
        text = " ".join(rng.choice(generated.WORDS, rng.integers(6, 16)))
        return Reference(make_benchmark_clip(exo, "exo", start, start + 4), Example(text))

    return [
        CaptionRequest(
            "", make_benchmark_clip(ego, "ego", start, start + 2), list(map(make_reference, starts))
        )
        for start, *starts in rng.uniform(0, 14, (count, 1 + SHOTS)).tolist()
    ]


def compare_captioners(
    directory: Path, sizes: generated.Sizes, count: int, plain_count: int, precisions: Sequence[str]
) -> list[dict]:
    """Return seconds per caption. The plain loop runs in float32, on frames decoded in advance."""
    os.environ["EGOKIT_CACHE"] = str(directory / ".cache")
    checkpoint = generated.write_captioner(directory, generated.SMALL_SIZES)
    config = generated.make_config(sizes)
    frozen = generated.make_tensors(generated.make_frozen_shapes(sizes), 1, DEVICE.type)
    fine_tuned = generated.make_tensors(generated.make_fine_tuned_shapes(sizes), 2, DEVICE.type)
    warm_up_request, *requests = make_requests(directory, 1 + count)

    def load_captioner(precision: str) -> ReleasedCaptioner:
        """The small files only provide the tokenizer. The weights are already on the device."""
        captioner = ReleasedCaptioner(checkpoint, precision=precision)
        weights = Weights(dict(frozen), "base"), Weights(dict(fine_tuned), "checkpoint")
        captioner.network = load_otter(config, *weights, DEVICE, getattr(torch, precision))
        prompter = captioner.prompter
        prompter.search_config = replace(prompter.search_config, max_length=CAPTION_LENGTH)
        prompter.decode_caption = str  # Compare token ids, since most are not in the tokenizer.
        captioner.generate_captions([warm_up_request], SHOTS)
        return captioner

    captioners = {precision: load_captioner(precision) for precision in precisions}
    network, prompter = captioners["float32"].network, captioners["float32"].prompter
    search_config = prompter.search_config
    plain_model = PlainLanguageModel(frozen | fine_tuned, config, prompter.image_token)
    inputs = [build_prompt_inputs(request, list(range(SHOTS)), SHOTS) for request in requests]
    prompts = [prompter.build_prompt(examples) for examples, _ in inputs]
    pixels = [
        [preprocess_frames(clip.read_frames(), network.image_size, DEVICE) for clip in clips]
        for _, clips in inputs[:plain_count]
    ]

    def encode_plainly(clips: list[torch.Tensor]) -> torch.Tensor:
        beam_clips = clips * search_config.beam_count
        patches = (network.vision(frames).last_hidden_state[:, 1:] for frames in beam_clips)
        return torch.stack(list(map(network.perceiver, patches))).unflatten(0, (-1, len(clips)))

    generate_plainly = partial(plain_model.generate_tokens, config=search_config)
    plain_latents, plain_encoding = time_call(lambda: list(map(encode_plainly, pixels)))
    time_call(
        lambda: generate_plainly(
            prompts[0], plain_latents[0], config=replace(search_config, max_length=1)
        )
    )
    expected, plain_decoding = time_call(
        lambda: list(map(generate_plainly, prompts, plain_latents))
    )

    def measure_captioner(captioner: ReleasedCaptioner) -> list[dict]:
        results, seconds = time_call(lambda: captioner.generate_captions(requests, SHOTS))
        tensors = captioner.encode_clips([clip for _, clips in inputs for clip in clips]).tensors
        latents = [torch.stack([tensors[clip] for clip in clips]) for _, clips in inputs]
        arguments = prompts, latents, prompter.image_token, search_config
        _, decoding = time_call(lambda: captioner.network.generate_beams(*arguments))
        _, clip_seconds = time_call(lambda: captioner.network.encode_clip(pixels[0][0]))
        equal_count = sum(results[row].caption == str(ids) for row, ids in enumerate(expected))
        cosine = torch.cosine_similarity(latents[0].float(), plain_latents[0][0].cpu(), 2).min()
        agreement = f"{equal_count} of {plain_count} captions equal; latents' cosine {cosine:.5f}"
        if cosine < 0.99 or (captioner.precision == "float32" and equal_count < plain_count):
            raise AssertionError(agreement)
        job = f"Released captioner, {sizes.layers} layers, {captioner.precision}, per caption"
        shared_fields = {"peer": "the authors' loop, float32", "agreement": agreement}
        return [
            {
                "job": f"{job}: from video files",
                "peer_seconds": (plain_encoding + plain_decoding) / plain_count,
                "seconds": seconds / count,
                "note": f"{1 + SHOTS} new clips per caption, each encoded in {clip_seconds:.3f} s",
                **shared_fields,
            },
            {
                "job": f"{job}: from cached latents",
                "peer_seconds": plain_decoding / plain_count,
                "seconds": decoding / count,
                "note": f"A batch of {count}. The peer's encoding is not counted.",
                **shared_fields,
            },
        ]

    return [row for captioner in captioners.values() for row in measure_captioner(captioner)]


def measure_loading(checkpoint: Path) -> None:
    """Load the weights and caption one clip, so that every memory-mapped weight is read."""
    captioner = ReleasedCaptioner(checkpoint)
    network, seconds = time_call(lambda: captioner.network)
    latents, _ = time_call(lambda: network.encode_clip(torch.zeros(2, 3, 224, 224)))
    prompter = captioner.prompter
    prompts, config = [prompter.build_prompt([])], replace(prompter.search_config, max_length=2)
    time_call(
        lambda: network.generate_beams(prompts, [latents[None]], prompter.image_token, config)
    )
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{captioner.precision}: loaded in {seconds:.1f} s, peak {peak_gigabytes:.2f} GB")


def measure_memory(directory: Path) -> None:
    """Each step runs in its own process, so that its peak memory is measured alone."""
    subprocess.run([sys.executable, __file__, "write", "--path", directory], check=True)
    byte_count = sum(path.stat().st_size for path in directory.rglob("*"))
    print(f"The files hold {byte_count / 1e9:.2f} GB.", flush=True)
    command = [sys.executable, __file__, "load", "--path", next(directory.glob("*.pt"))]
    for precision in PRECISIONS:
        subprocess.run(command, check=True, env=os.environ | {"EGOKIT_PRECISION": precision})


def measure_encoders(sizes: generated.Sizes, count: int) -> None:
    frames = torch.randint(256, (count, 8, 224, 224, 3), dtype=torch.uint8)
    for view, make_shapes in generated.ENCODER_SHAPES.items():
        for precision in PRECISIONS:
            weights = Weights(generated.make_tensors(make_shapes(sizes), 0, DEVICE.type), view)
            encoder = load_encoder(view, weights, DEVICE, getattr(torch, precision))
            seconds = min(time_call(partial(encoder.encode, frames))[1] for _ in range(2))
            print(f"{view}, {precision}: {count / seconds:.3g} feature vectors per second")


def main() -> None:
    is_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("job", choices=["captions", "memory", "encoders", "write", "load"])
    parser.add_argument("--depth", type=int, default=24 if is_gpu else 2)
    parser.add_argument("--clips", type=int, default=32 if is_gpu else 8)
    parser.add_argument("--plain-clips", type=int, default=8 if is_gpu else 2)
    parser.add_argument("--path", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    depth = arguments.depth
    sizes = generated.Sizes(layers=depth, vision_layers=depth, resampler_layers=max(1, depth // 4))
    with tempfile.TemporaryDirectory() as directory:
        if arguments.job == "captions":
            counts = arguments.clips, arguments.plain_clips
            precisions = PRECISIONS if is_gpu else ["float32"]
            for row in compare_captioners(Path(directory), sizes, *counts, precisions):
                print(
                    f"{row['job']}: {row['seconds']:.3f} s against {row['peer_seconds']:.3f} s, "
                    f"{row['peer_seconds'] / row['seconds']:.1f}x. {row['agreement']}."
                )
        elif arguments.job == "memory":
            measure_memory(Path(directory))
        elif arguments.job == "encoders":
            measure_encoders(sizes, arguments.clips)
        elif arguments.job == "write":
            generated.write_captioner(arguments.path, generated.Sizes())
        else:
            measure_loading(arguments.path)


if __name__ == "__main__":
    main()
