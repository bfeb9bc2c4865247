"""`speech.webm` is eSpeak NG saying "Now add the water and some salt", after a second's silence."""

import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import torch
import transformers

import egokit
from egokit.io.subtitles import Cue
from egokit.library import speech
from egokit.utils.errors import InputError

WHISPER = "openai/whisper-tiny"
SPEECH = Path(__file__).with_name("speech.webm")


def write_noise_video(path, first_frame, noisy_seconds):
    """Write 20 s of video that starts at `first_frame`, with audio in `noisy_seconds`."""
    path.parent.mkdir(exist_ok=True)
    noise = np.random.default_rng(0).integers(-500, 500, (1, 16_000), np.int16)
    with av.open(str(path), "w") as container:
        video = container.add_stream("ffv1", 1, width=16, height=16)
        audio = container.add_stream("pcm_s16le", 16_000, layout="mono")
        for second in range(first_frame + 20):
            if second >= first_frame:
                frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
                frame.pts = second
                container.mux(video.encode(frame))
            if second in noisy_seconds:
                frame = av.AudioFrame.from_ndarray(noise, "s16", "mono")
                frame.sample_rate, frame.pts = 16_000, second * 16_000
                container.mux(audio.encode(frame))
    return path


@pytest.mark.slow
@pytest.mark.network
def test_index_transcribes_speech_and_ignores_noise(write_video, tiny_clip, tmp_path):
    write_noise_video(tmp_path / "in/noise.mkv", 0, range(5))
    for name in ("Soup.f137.mp4", "stew.mp4"):
        write_video(tmp_path / "in" / name, range(0, 6000, 500))
    for name in ("Soup.f251.webm", "stew.f251.webm"):
        shutil.copy(SPEECH, tmp_path / "in" / name)
    (tmp_path / "in/stew.srt").write_text("1\n00:00:00,000 --> 00:00:02,000\ncut\n")
    library = egokit.index(tmp_path / "in", tmp_path / "library", tiny_clip, transcriber=WHISPER)
    clips = library.index.clips.set_index("video_id")
    assert "water" in clips.text["Soup.f137"] and clips.written_by["Soup.f137"] == WHISPER
    assert clips.text["stew"] == "cut" and set(clips.text[["noise"]]) == {""}


def test_transcript_is_timed_from_first_frame_and_cached(tmp_path, monkeypatch):
    def transcribe_samples(self, samples, path):
        calls.append(path)
        return [Cue(0, len(samples) / speech.SAMPLE_RATE, f"line {len(calls)}")]

    calls = []
    monkeypatch.setenv("EGOKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(speech.Transcriber, "_transcribe_samples", transcribe_samples)
    monkeypatch.setattr(speech, "MAX_SEGMENT_SECONDS", 3)
    transformers.WhisperConfig().save_pretrained(tmp_path / "model")
    video = write_noise_video(tmp_path / "v.mkv", 2, [4, 5, 6, 7, 12])
    for _ in range(2):
        cues = speech.Transcriber(str(tmp_path / "model")).transcribe(video)
        assert cues[["start", "end"]].to_numpy().tolist() == [[2, 5], [5, 6], [10, 11]]
    assert len(calls) == 3


def test_non_whisper_model_raises(tiny_clip):
    with pytest.raises(InputError, match=f"not a Whisper model. Try {WHISPER}"):
        speech.Transcriber(tiny_clip)


def test_audio_is_read_across_channel_layout_change(tmp_path):
    streams = []
    for layout in ("mono", "stereo"):
        with av.open(str(tmp_path / "audio.ts"), "w") as container:
            stream = container.add_stream("mp2", 16_000, layout=layout)
            frame = av.AudioFrame.from_ndarray(np.ones((1, 16_000), np.int16), "s16", "mono")
            frame.sample_rate, frame.pts = 16_000, 0
            container.mux([*stream.encode(frame), *stream.encode()])
        streams.append((tmp_path / "audio.ts").read_bytes())
    (tmp_path / "audio.ts").write_bytes(b"".join(streams))
    segments = speech.read_audio_segments(tmp_path / "audio.ts")
    assert sum(len(samples) for _, samples in segments) == pytest.approx(32_000, rel=0.1)


@pytest.fixture
def delayed_speech():
    """20 s of faint noise, with the recording from second 12 to about 14.4."""
    ((_, recording),) = speech.read_audio_segments(SPEECH)
    recording = recording[np.flatnonzero(np.abs(recording) > 0.02)[0] :]
    samples = np.random.default_rng(0).normal(0, 0.003, 20 * speech.SAMPLE_RATE).astype(np.float32)
    samples[12 * speech.SAMPLE_RATE :][: len(recording)] += recording
    return samples


@pytest.mark.slow
@pytest.mark.network
def test_cue_excludes_preceding_silence(delayed_speech):
    (cue,) = speech.Transcriber(WHISPER)._transcribe_samples(delayed_speech, SPEECH)
    assert "water" in cue.text
    assert (cue.start, cue.end) == pytest.approx((12, 14.4), abs=0.6)


def test_turbo_architecture_is_not_used_for_translation(tmp_path):
    transformers.WhisperConfig(encoder_layers=32, decoder_layers=4).save_pretrained(tmp_path)
    assert not speech.Transcriber(str(tmp_path)).can_translate


@pytest.mark.slow
@pytest.mark.network
def test_model_that_cannot_translate_accepts_only_english(delayed_speech, monkeypatch):
    transcriber = speech.Transcriber(WHISPER)
    transcriber.can_translate = False
    assert "water" in transcriber._transcribe_samples(delayed_speech, SPEECH)[0].text
    _, model = transcriber._processor_and_model
    german = torch.tensor([model.generation_config.lang_to_id["<|de|>"]])
    monkeypatch.setattr(model, "detect_language", lambda *arguments, **options: german)
    with pytest.raises(InputError, match=f"not English.*such as {WHISPER}"):
        transcriber._validate_english(delayed_speech, SPEECH)
