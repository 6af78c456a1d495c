"""Listing and decoding image and audio files."""

from __future__ import annotations

import collections
import contextlib
import importlib.util
import io
import math
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

MAX_AUDIO_SECONDS = 30
_UNSUPPORTED_IMAGE_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
"""Pillow registers these formats, but needs external programs to decode them."""
_STANDARD_WHITE_LEVELS = (1, 255, 4095, 65535)
_MIN_CROP_RATIO = 0.45


@dataclass(frozen=True)
class Modality:
    """A type of non-text input."""

    column: str
    """The column in which `list_records` stores a file's path."""
    description: str
    """A plural noun, for messages."""
    packages: tuple[str, ...]
    get_suffixes: Callable[[], set[str]]

    def check_dependencies(self) -> None:
        """Raise ImportError unless the ``packages`` that decode this modality are installed."""
        if not all(map(importlib.util.find_spec, self.packages)):
            raise ImportError(f"reading {self.description} requires: pip install pillow soundfile soxr")

    def list_records(self, directory: Path, notes: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the location and fields of each non-hidden file under ``directory``, labeled by its subdirectory.

        The count of files with an unsupported suffix is appended to ``notes``.
        """
        suffixes, file_count = self.get_suffixes(), 0
        skipped_counts: collections.Counter[str] = collections.Counter()
        for path in sorted(directory.rglob("*")):
            relative_path = path.relative_to(directory)
            if not path.is_file() or any(part.startswith(".") for part in relative_path.parts):
                continue
            if path.suffix.lower() in suffixes:
                file_count += 1
                fields = {self.column: str(relative_path), "label": relative_path.parent.name or None}
                yield f"{path} (labeled by its directory)", fields
            else:
                skipped_counts[path.suffix.lower() or "without a suffix"] += 1
        skipped = ", ".join(f"{count} {suffix}" for suffix, count in skipped_counts.most_common())
        if not file_count:
            raise ValueError(
                f"{directory} contains no {self.description} in a supported format"
                + (f", only {skipped}" if skipped else "")
            )
        if skipped_counts:
            notes.append(f"skipped {skipped_counts.total()} files that are not supported {self.description}: {skipped}")


def _get_image_suffixes() -> set[str]:
    from PIL import Image

    if importlib.util.find_spec("pillow_heif"):
        importlib.import_module("pillow_heif").register_heif_opener()
    return {
        suffix
        for suffix, image_format in Image.registered_extensions().items()
        if image_format in Image.OPEN and image_format not in _UNSUPPORTED_IMAGE_FORMATS
    }


IMAGE_MODALITY = Modality("image", "images", ("PIL",), _get_image_suffixes)
AUDIO_MODALITY = Modality(
    "audio", "audio files", ("soundfile", "soxr"), lambda: {".wav", ".flac", ".ogg", ".opus", ".mp3"}
)


@dataclass(frozen=True)
class MediaFile:
    """An image or audio file that is decoded on demand."""

    content: Path | bytes
    crop_index: int = 0
    """0 selects the full image. Any other value selects a deterministic random crop."""

    @classmethod
    def from_value(cls, value: Any, base_directory: Path) -> MediaFile:
        """Wrap a path relative to ``base_directory``, or a dataset cell. Raises TypeError for any other ``value``."""
        content = value.get("bytes") or value.get("path") if isinstance(value, Mapping) else value
        if not isinstance(content, str | bytes):
            raise TypeError(f"expected a file path or bytes, got {type(content).__name__}")
        return cls(content if isinstance(content, bytes) else base_directory / content)

    @contextlib.contextmanager
    def _open_content(self) -> Iterator[Any]:
        try:
            with io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content.open("rb") as file:
                yield file
        except (OSError, RuntimeError, ValueError) as error:
            name = "a file in the dataset" if isinstance(self.content, bytes) else self.content
            raise ValueError(f"cannot read {name}: {error}") from error

    def load_image(self) -> Any:
        """Return the image in 8-bit RGB, with its EXIF orientation and ``crop_index`` applied."""
        from PIL import Image, ImageOps

        with self._open_content() as file, Image.open(file) as stored_image:
            image = _convert_to_rgb(ImageOps.exif_transpose(stored_image))
        if not self.crop_index:
            return image
        generator = random.Random(f"{self.crop_index} {image.size} {image.getpixel((0, 0))}")
        ratio = generator.uniform(_MIN_CROP_RATIO, 1)
        left, top = (int(generator.uniform(0, 1 - ratio) * side) for side in image.size)
        return image.crop((left, top, left + math.ceil(ratio * image.width), top + math.ceil(ratio * image.height)))

    def is_audio_truncated(self) -> bool:
        """Whether the clip is longer than the `MAX_AUDIO_SECONDS` that `load_audio` returns."""
        import soundfile

        with self._open_content() as file, soundfile.SoundFile(file) as audio:
            return audio.frames > MAX_AUDIO_SECONDS * audio.samplerate

    def load_audio(self, sampling_rate: int) -> Any:
        """Return the first `MAX_AUDIO_SECONDS` as a mono waveform at ``sampling_rate``."""
        import soundfile
        import soxr

        with self._open_content() as file, soundfile.SoundFile(file) as audio:
            samples = audio.read(MAX_AUDIO_SECONDS * audio.samplerate, dtype="float32", always_2d=True)
            if not len(samples):
                raise ValueError("the clip is empty")
            return soxr.resample(samples.mean(1), audio.samplerate, sampling_rate)


def _convert_to_rgb(image: Any) -> Any:
    """Return ``image`` in 8-bit RGB. ``Image.convert`` alone clips high bit depths and discards the alpha channel."""
    from PIL import Image, ImageStat

    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
        black, max_value = min(0.0, values.min()), values.max()
        white = next((level for level in _STANDARD_WHITE_LEVELS if max_value <= level and not black), max_value)
        image = Image.fromarray(((values - black) / max(white - black, 1e-30) * 255).round().astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    visible_stats = ImageStat.Stat(image.convert("L"), image.getchannel("A"))
    is_light = visible_stats.count[0] and visible_stats.mean[0] > 200
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_light else "white"), image).convert("RGB")
