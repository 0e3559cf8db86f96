"""Silero VAD's shipped file: state between calls, two sample rates, and further methods."""

import shutil
import subprocess
import wave
from importlib.metadata import distribution

import numpy as np
import pytest
import torch
import torch.nn.functional as F

SOURCE = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit")
SENTENCES = (
    "The quick brown fox jumps over the lazy dog. " * 2 + "Then it rests for a while, and nobody speaks of it. " * 2
)


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """A function from a sample rate to ten seconds of speech, the first of which is silent."""
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    path = tmp_path_factory.mktemp("speech") / "speech.wav"
    subprocess.run(["espeak-ng", "-w", path, SENTENCES], check=True)
    with wave.open(str(path)) as file:
        recorded = file.getframerate()
        samples = torch.from_numpy(np.frombuffer(file.readframes(9 * recorded), np.int16) / 32768).float()
    assert len(samples) == 9 * recorded
    return lambda rate: F.pad(F.interpolate(samples[None, None], 9 * rate, mode="linear")[0], (rate, 0))


@torch.no_grad()
def test_follows_its_source_chunk_by_chunk(speech, converted, imported):
    source = torch.jit.load(str(SOURCE))
    model = imported(converted(source, speech(16000)[:, 20000:20512], 16000).folder).load()
    with torch.jit.optimized_execution(False):
        for rate, size in ((16000, 512), (8000, 256)):
            heard = []
            for index, chunk in enumerate(speech(rate).split(size, 1)[:-1]):
                if index == 150:
                    source.reset_states()
                    model.reset_states()
                heard.append(source(chunk, rate))
                assert torch.equal(model(chunk, rate), heard[-1])
            assert max(heard[:20]) < 0.5 < max(heard)  # the threshold that its authors use
            assert torch.equal(model.audio_forward(speech(rate), rate), source.audio_forward(speech(rate), rate))
