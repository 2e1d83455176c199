"""Checks audio files, and reads them as mono samples."""

from pathlib import Path

import numpy as np
import soundfile
import soxr

from evalkit.data.sample import BadRowError, FileFacts
from evalkit.files import digest_file

AUDIO_SUFFIXES = {".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff", ".aif", ".sph", ".au"}
MAX_CLIP_HOURS = 4
_BLOCK_FRAMES = 1 << 20


def probe_audio(path: Path) -> FileFacts:
    """Return its length and content hash. All of it is decoded, as damage may lie anywhere."""
    try:
        with soundfile.SoundFile(path) as file:
            # A cut-off Ogg stream claims the largest possible length.
            if MAX_CLIP_HOURS * 3600 * file.samplerate < file.frames < 2**62:
                raise BadRowError(f"{path} is over the limit of {MAX_CLIP_HOURS} hours: split it")
            frames = 0
            while len(block := file.read(_BLOCK_FRAMES, dtype="float32")):
                if not np.isfinite(block).all():
                    raise BadRowError(f"{path} holds samples that are not finite")
                frames += len(block)
            if _is_cut_off(file, frames):
                raise BadRowError(f"{path} is cut off: copy it again")
            seconds = frames / file.samplerate
    except soundfile.LibsndfileError as error:
        raise BadRowError(
            f"{path} is damaged or is not WAV, FLAC, MP3 or Ogg audio "
            f"({error.error_string.strip(' .')})"
        ) from None
    if not frames:
        raise BadRowError(f"{path} holds no audio")
    return {"seconds": seconds, "digest": digest_file(path)}


def read_audio(
    path: str, rate: int, start: float = 0.0, end: float | None = None, channel: int | None = None
) -> np.ndarray:
    """Return that channel, or the mean of all, resampled to `rate`."""
    with soundfile.SoundFile(path) as file:
        first = round(start * file.samplerate)
        if first:
            file.seek(first)
        count = -1 if end is None else round(end * file.samplerate) - first
        frames = file.read(count, dtype="float32", always_2d=True)
        mono = frames.mean(axis=1) if channel is None else frames[:, channel].copy()
        return mono if file.samplerate == rate else soxr.resample(mono, file.samplerate, rate)


def count_channels(path: Path) -> int:
    return soundfile.info(path).channels


def _is_cut_off(file: soundfile.SoundFile, frames: int) -> bool:
    if file.format == "WAV":
        # libsndfile reads what is there, and notes the header's claim in its log. Programs that
        # write to a pipe cannot know the length, and claim a huge one.
        for line in file.extra_info.splitlines():
            if line.startswith("data") and "should be" in line:
                claimed, actual = (int(word) for word in line.strip(")").split() if word.isdigit())
                return actual + 64 < claimed < 0x7FFF0000
    return file.format != "MP3" and frames < file.frames  # an MP3's length is an estimate
