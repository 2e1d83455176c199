"""Checks an image file before any model sees it."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from evalkit.data.sample import BadRowError, FileFacts
from evalkit.errors import EvalkitError, describe_extra, summarize
from evalkit.files import digest_file

# HEIC cannot be read. It is listed so that such a file is a bad row, and is not passed over.
IMAGE_SUFFIXES = {
    ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".ppm",
    ".pgm", ".heic",
}  # fmt: skip
MAX_PIXELS = 80_000_000
# A processor enlarges the short side, and the long one with it.
MAX_ASPECT = 200
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")


def probe_image(path: Path) -> FileFacts:
    """Return its content hash. All of it is decoded, as damage may lie anywhere."""
    try:
        from PIL import Image
    except ImportError:
        raise EvalkitError(describe_extra("an image", "image")) from None
    too_large = f"{path} is over the limit of {MAX_PIXELS // 10**6} megapixels: shrink it"
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise BadRowError(too_large)
            if max(image.size) > MAX_ASPECT * min(image.size):
                raise BadRowError(f"{path} is over {MAX_ASPECT} times as long as wide: crop it")
            image.load()
            image.getexif()
            _in_eight_bits(image, path)
    except Image.DecompressionBombError:
        raise BadRowError(too_large) from None
    except Image.UnidentifiedImageError:
        raise BadRowError(f"{path} is none of {', '.join(_FORMATS)}: convert it") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BadRowError(f"{path} is damaged ({summarize(error)}): copy it again") from None
    return {"digest": digest_file(path)}


def read_image(path: str) -> Any:
    """Return the image upright and in RGB, as transformers' loader does."""
    from PIL import Image, ImageOps

    with Image.open(path, formats=_FORMATS) as image:
        return _in_eight_bits(ImageOps.exif_transpose(image), Path(path)).convert("RGB")


def _in_eight_bits(image: Any, path: Path) -> Any:
    """Scale a 16-bit image down. Pillow would cut its values off at 255, which leaves it white."""
    from PIL import Image

    if not image.mode.startswith(("I", "F")):
        return image
    pixels = np.asarray(image)
    low, high = pixels.min(), pixels.max()
    # Cameras and scanners put 8 to 12 bits in such files too, and do not say where white is.
    if image.mode == "F" or low < 0 or not (1 << 12 <= high < 1 << 16 or high == 0):
        raise BadRowError(
            f"{path} has a depth of {8 * pixels.itemsize} bits, with values from {low:g} to "
            f"{high:g}, so its white is unknown: save it with 8 bits, or scale it to 65,535"
        )
    return Image.fromarray(np.rint(pixels / 257).astype(np.uint8))
