"""Jobs that run a network: embedding at the released size, captioning, and extraction."""

import json

import numpy as np
from job import Job, TimedFunction, write_ek100_subset

SAMPLE_COUNT = 16  # Items that the per-item loader reads, in the authors' batches of 4.


class Ek100Embedding(Job):
    """A tenth of EK100 from features on disk, with random weights of the released sizes."""

    peer_name = "a per-item loader (ours)"
    benchmark, dataset, tolerance = "ek100_mir", "ek100", 1e-5

    def write_annotations(self):
        return write_ek100_subset(self, int(966.8 * self.scale))

    def prepare(self) -> None:
        import torch
        from tokenizers import Tokenizer

        from egokit.datasets.release import FEATURE_DIRECTORIES
        from egokit.models.egoinstructor.discovery import CLIP_TOKENIZER
        from egokit.models.protocols import FeatureSpec
        from egokit.models.retriever.network import Retriever
        from egokit.models.retriever.settings import Architecture
        from egokit.utils.hub import get_model_file

        torch.manual_seed(0)
        (features := self.directory / FEATURE_DIRECTORIES[self.dataset]["ego"]).mkdir()
        for video, end in self.write_annotations().clips.groupby("video_id").end.max().items():
            torch.save(torch.randn(int(end) + 2, 768).half(), features / f"{video}.pth.tar")
        architecture = Architecture(samples=32, text=None, text_width=768, text_layers=12)
        tokenizer = Tokenizer.from_file(str(get_model_file(CLIP_TOKENIZER, "tokenizer.json")))
        Retriever(architecture, {"ego": FeatureSpec(768)}, tokenizer).save(self.directory / "model")

    def _load(self):
        import egokit
        from egokit.models.retriever.network import Retriever

        model = Retriever.load(self.directory / "model")
        return model, egokit.load_benchmark(self.benchmark, self.directory)

    def list_items(self, benchmark) -> list:
        """Return the first items, each a text with the clips that it is compared with."""
        return [(clip.text, [clip]) for clip in benchmark.queries.head(SAMPLE_COUNT).itertuples()]

    def load_peer(self) -> TimedFunction:
        import torch

        from egokit.datasets.features import sample_clip_rows
        from egokit.models.retriever.towers import Blocks

        def run_stock_layers(blocks, x: torch.Tensor, causal: bool = False) -> torch.Tensor:
            mask = torch.nn.Transformer.generate_square_subsequent_mask(77) if causal else None
            for layer in blocks.layers:
                x = layer(x, mask, is_causal=causal)
            return blocks.norm(x)

        Blocks.forward = run_stock_layers
        model, benchmark = self._load()
        items, tower, directory = (
            self.list_items(benchmark),
            model.text,
            benchmark.features["ego"].path,
        )
        self.sample_fraction = len(items) / len(benchmark)

        def load_frames(clip) -> torch.Tensor:
            video = torch.load(directory / f"{clip.video_id}.pth.tar")
            rows = sample_clip_rows(np.array([clip.start]), np.array([clip.end]), len(video), 32)
            return video[rows[0]].float()

        @torch.inference_mode()
        def embed_items() -> list[float]:
            scores = []
            for start in range(0, len(items), 4):
                texts, clips = zip(*items[start : start + 4], strict=True)
                tokens = tower.tokenize(texts)
                padded = torch.tensor([ids + [0] * (77 - len(ids)) for ids in tokens])
                hidden = tower.blocks(tower.tokens(padded) + tower.positions, causal=True)
                ends = hidden[range(len(tokens)), [len(ids) - 1 for ids in tokens]]
                video = torch.stack([load_frames(clip) for options in clips for clip in options])
                video = model.encode_clips(video, "ego").unflatten(0, (len(texts), -1))
                cosines = torch.cosine_similarity(model.text_projection(ends)[:, None], video, 2)
                scores += cosines.flatten().tolist()
            return scores

        return embed_items

    def compute_similarities(self, benchmark, embeddings) -> np.ndarray:
        clips, texts = embeddings.normalize()
        query_texts = benchmark.queries.text.head(SAMPLE_COUNT)
        rows = [benchmark.candidates.text.tolist().index(text) for text in query_texts]
        return (clips[:SAMPLE_COUNT] * texts[rows]).sum(1)

    def load_egokit(self) -> TimedFunction:
        from egokit.evaluation.predict import predict

        model, benchmark = self._load()

        def embed_items() -> list[float]:
            embeddings = predict(model, benchmark).answers
            return self.compute_similarities(benchmark, embeddings).ravel().tolist()

        return embed_items

    def get_command(self) -> list[str]:
        options = [f"--model={self.directory}/model", f"--data={self.directory}"]
        return ["evaluate", self.benchmark, *options]


class McqEmbedding(Ek100Embedding):
    """200 questions in EgoMCQ's format, drawn from 500 of EK100's clips."""

    benchmark, dataset = "egomcq", "ego4d"

    def write_annotations(self):
        import egokit

        clips, rng = write_ek100_subset(self, int(500 * self.scale)).clips, np.random.default_rng(0)
        names = {"video_id": "video_uid", "start": "clip_start", "end": "clip_end"}
        clips = clips[[*names, "text"]].rename(columns=names | {"text": "clip_text"})
        questions = {}
        for number in range(int(200 * self.scale)):
            options = clips.sample(5, random_state=rng).to_dict("records")
            questions[number] = {"query": options[0], "choices": dict(enumerate(options))}
            questions[number] |= {"answer": 0, "types": 1}
        (self.directory / "egomcq.json").write_text(json.dumps(questions))
        return egokit.load_benchmark("egomcq", self.directory)

    def list_items(self, benchmark) -> list:
        options = [benchmark.candidates.iloc[rows] for rows in benchmark.options[:SAMPLE_COUNT]]
        clips = [list(table.itertuples()) for table in options]
        return list(zip(benchmark.texts.text, clips, strict=False))

    def compute_similarities(self, benchmark, embeddings) -> np.ndarray:
        return benchmark.get_option_scores(embeddings)


class Generation(Job):
    """48 captions of 12 tokens from DistilGPT-2, with three beams and four references each."""

    peer_name = "one clip at a time, no cache (ours)"

    def prepare(self) -> None:
        np.save(
            self.directory / "bank.npy", np.random.default_rng(0).standard_normal((100, 4, 768))
        )

    def _load(self):
        import torch

        from egokit.datasets.clips import ClipSet
        from egokit.datasets.features import Features
        from egokit.datasets.manifests import open_data_root
        from egokit.datasets.youcook2 import read_steps
        from egokit.models.captioner.network import Captioner
        from egokit.models.captioner.settings import Architecture
        from egokit.models.protocols import FeatureSpec
        from egokit.retrieval.references import ReferenceClips

        torch.manual_seed(0)
        architecture = Architecture(width=512, resampler_layers=2, queries=16, every=2, expansion=1)
        expects = dict.fromkeys(("ego", "exo"), FeatureSpec(768))
        model = (
            Captioner(architecture, expects, "distilbert/distilgpt2").requires_grad_(False).eval()
        )
        for block in model.blocks:
            block.gates.fill_(0.03)
        model.end.bias.fill_(-20)  # It is untrained, so every caption runs to the limit.
        clips = read_steps(open_data_root(self.data)).head(100).drop(columns=["start", "end"])
        bank = ClipSet(clips, Features(self.directory / "bank.npy", order=clips.clip_id.tolist()))
        rng, count = np.random.default_rng(0), round(48 * self.scale)
        references = ReferenceClips(bank, rng.integers(100, size=(count, 4)))
        return model, rng.standard_normal((count, 4, 768), np.float32), references

    def load_peer(self) -> TimedFunction:
        import torch

        model, frames, references = self._load()
        self.sample_fraction = 4 / len(frames)

        def caption_clip(query: np.ndarray, rows: np.ndarray) -> str:
            reference_clips = references.bank.clips.iloc[rows[::-1]]
            latents = model.encode_clips(
                torch.tensor(references.bank.features.sample(reference_clips)), "exo"
            )
            videos = torch.cat([latents, model.encode_clips(torch.tensor(query)[None], "ego")])[
                None
            ]
            prompt, beams = model.tokenize(reference_clips.text.tolist()), [(0.0, [])]
            for length in range(13):
                tokens = model.build_sequences([prompt] * len(beams), [words for _, words in beams])
                hidden = model.compute_hidden_states(tokens, videos.expand(len(beams), -1, -1, -1))[
                    :, -1
                ]
                scores = model.compute_logits(hidden).log_softmax(1)
                for row, (total, words) in zip(scores, beams, strict=True):
                    row += total
                    repeats = zip(words, words[1:], words[2:], strict=False)
                    row[[c for a, b, c in repeats if [a, b] == words[-2:]]] = -torch.inf
                if length < 12:
                    best, indices = scores[:, :-1].flatten().topk(3)
                    selected = [divmod(index, scores.shape[1] - 1) for index in indices.tolist()]
                    extended = [[*beams[parent][1], word] for parent, word in selected]
                    beams = list(zip(best, extended, strict=True))
            words = beams[scores[:, -1].argmax()][1]
            return " ".join(model.tokenizer.decode(words).split())

        return lambda: list(map(caption_clip, frames[:4], references.rows))

    def load_egokit(self) -> TimedFunction:
        from egokit.models.captioner.decoding import generate_captions
        from egokit.models.captioner.settings import GenerationConfig
        from egokit.utils.devices import prepare_for_inference

        model, frames, references = self._load()
        prepare_for_inference(model)
        config = GenerationConfig(max_tokens=12)
        return lambda: [
            beams[0] for beams in generate_captions(model, frames, "ego", references, config)
        ]
