"""Decodes photos to upright 8-bit sRGB without metadata."""

import contextlib
import hashlib
import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError
from pillow_heif import register_heif_opener

from detector.errors import PhotoError
from detector.media.hdr import tone_map_image
from detector.media.pixel_budget import reserve_pixels

MAX_BYTES = 50_000_000
MAX_PIXELS = 120_000_000
MAX_STORED_BYTES = 4 * MAX_PIXELS  # For trusted files: the lossless copy of an upload may be this large.
WORKING_PIXELS = 52_000_000  # Larger photos are halved; the smallest detectable face is still large enough.
MIN_SIDE = 20
PREVIEW_SIDE = 1280
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF")  # The JPEG reader opens MPO too.
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif"}
    | {".heic", ".heif", ".hif", ".tif", ".tiff", ".bmp", ".gif"}
)
JPEG_XL_SIGNATURES = (b"\xff\x0a", b"\0\0\0\x0cJXL \r\n\x87\n")
TIFF_SIGNATURES = (b"II*\0", b"MM\0*")
RAW_UNSUPPORTED = "Camera RAW files, such as DNG, are not supported. Export the picture as JPEG or PNG."
TOO_MANY_PIXELS = f"The picture is larger than the limit of {MAX_PIXELS // 10**6} megapixels."

PhotoSource = str | os.PathLike[str] | bytes | Image.Image

# ImageOps.exif_transpose also rewrites the tags, and raises on damaged ones.
_ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

register_heif_opener()
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit.


def _format_size_error(limit: int = MAX_BYTES) -> str:
    return f"The file is larger than the limit of {limit // 10**6} MB."


def read_bytes(path: str | os.PathLike[str], max_bytes: int = MAX_BYTES) -> bytes:
    try:
        if Path(path).stat().st_size > max_bytes:
            raise PhotoError(_format_size_error(max_bytes))
        if not Path(path).is_file():
            raise PhotoError("This is not a file.")
        return Path(path).read_bytes()
    except OSError as error:
        raise PhotoError(f"The file cannot be read: {error.strerror}.") from error


def read_stream_bytes(file: BinaryIO) -> bytes:
    if file.seek(0, os.SEEK_END) > MAX_BYTES:
        raise PhotoError(_format_size_error())
    file.seek(0)
    return file.read()


def read_photo(source: PhotoSource, max_bytes: int = MAX_BYTES) -> Image.Image:
    """Decode a photo, or raise `PhotoError` naming the cause."""
    with open_image(source, max_bytes) as (image, _):
        return to_upright_srgb(image)


@contextlib.contextmanager
def open_image(
    source: PhotoSource, max_bytes: int = MAX_BYTES, reduced: bool = False
) -> Iterator[tuple[Image.Image, tuple[int, int]]]:
    """Yield the decoded image with its metadata, and its full size, while holding a pixel reservation.

    HDR files are tone-mapped. With `reduced`, a JPEG above `WORKING_PIXELS` is decoded at half size.
    """
    if not isinstance(source, Image.Image | bytes):
        source = read_bytes(source, max_bytes)
    with _translate_errors():
        image = source if isinstance(source, Image.Image) else _open_bytes(source, max_bytes)
        width, height = image.size
        if width * height > MAX_PIXELS:
            raise PhotoError(TOO_MANY_PIXELS)
        if image.format == "TIFF" and _is_raw(image):
            raise PhotoError(RAW_UNSUPPORTED)
        if min(image.size) < MIN_SIDE:
            raise PhotoError(f"The picture is too small: {width}×{height} pixels, and each side needs {MIN_SIDE}.")
    with reserve_pixels(width * height):
        with _translate_errors():
            if width * height > WORKING_PIXELS and isinstance(source, bytes):
                if image.format == "JPEG" and reduced:
                    image.draft(None, (width // 2, height // 2))
                elif image.format == "WEBP" and not is_animation(image):
                    image = _decode_large_webp(image, source)
            try:
                image.load()
            except OSError:
                if not (isinstance(source, bytes) and image.format == "JPEG"):
                    raise
                image = _decode_without_end_marker(source)
            if isinstance(source, bytes):
                tone_map_image(image, source)
        # Pillow applies a TIFF's orientation on load, which may change its size.
        yield image, (width, height) if image.format == "JPEG" else image.size


def make_working_copy(image: Image.Image, size: tuple[int, int]) -> tuple[Image.Image, list[int]]:
    """Return `image` in upright sRGB, halved if it exceeds `WORKING_PIXELS`, and the full `size` after orientation."""
    photo = to_upright_srgb(image, halved=image.width * image.height > WORKING_PIXELS)
    return photo, sorted(size, reverse=photo.width > photo.height)


def to_upright_srgb(image: Image.Image, halved: bool = False) -> Image.Image:
    with _translate_errors():
        if halved and image.mode in ("RGB", "RGBA", "L", "CMYK"):  # Reduce first, so that no full-size copy is made.
            photo = _to_srgb(image.reduce(2))
        else:
            photo = _to_srgb(image).reduce(2) if halved else _to_srgb(image)
    with contextlib.suppress(Exception):  # Corrupt EXIF raises arbitrary types; the pixels are still valid.
        photo = photo.transpose(_ORIENTATION_TRANSPOSES[image.getexif()[ExifTags.Base.Orientation]])
    photo.info = {}
    return photo


def is_animation(image: Image.Image) -> bool:
    """Return whether `image` has several frames or pages. Those of MPO and HEIF are variants of one image."""
    with contextlib.suppress(Exception):  # Raised if a second frame exists but is corrupt.
        return image.format not in ("MPO", "HEIF") and getattr(image, "is_animated", False)
    return True


def has_image_signature(file: IO[bytes]) -> bool:
    """Return whether `file` starts like an image, including the formats that are rejected with their own message."""
    if file.read(12).startswith((*JPEG_XL_SIGNATURES, *TIFF_SIGNATURES)):
        return True
    with contextlib.suppress(Image.DecompressionBombError):
        try:
            Image.open(file, formats=FORMATS)
        except (OSError, ValueError):
            return False
    return True


def compute_pixel_digest(image: Image.Image) -> str:
    """Return the SHA-256 of the size and pixels, which is independent of the file format."""
    digest = hashlib.sha256(f"{image.width}x{image.height}".encode())
    digest.update(image.tobytes())
    return digest.hexdigest()


def downscale(photo: Image.Image, factor: float) -> Image.Image:
    """Return a copy scaled by `factor`, or `photo` itself if `factor` >= 1."""
    if factor >= 1:
        return photo
    size = (max(1, round(photo.width * factor)), max(1, round(photo.height * factor)))
    return photo.resize(size, Image.Resampling.BILINEAR, reducing_gap=1.0)


def make_preview(photo: Image.Image) -> Image.Image:
    return downscale(photo, PREVIEW_SIDE / max(photo.size))


def encode_image(image: Image.Image, image_format: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except PhotoError:
        raise
    except Image.DecompressionBombError as error:
        raise PhotoError(TOO_MANY_PIXELS) from error
    except Exception as error:  # Decoders raise arbitrary exception types on corrupt input.
        raise PhotoError("The file is truncated or damaged.") from error


def _open_bytes(data: bytes, max_bytes: int) -> Image.Image:
    if len(data) > max_bytes:
        raise PhotoError(_format_size_error(max_bytes))
    if not data:
        raise PhotoError("The file is empty.")
    if data.startswith(JPEG_XL_SIGNATURES):
        raise PhotoError("JPEG XL is not supported. Save the picture as JPEG or PNG.")
    try:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError as error:
        raise PhotoError(
            "The file is damaged or is not a photo or clip: PDF, SVG and camera RAW (such as DNG) are not supported. "
            "Use JPEG, PNG, WebP, HEIC, AVIF, TIFF, BMP, GIF, MP4, MOV, WebM or MKV."
        ) from error


def _is_raw(image: Image.Image) -> bool:
    """A RAW file is a TIFF whose first image is only a preview."""
    tags = image.getexif()
    return ExifTags.Base.DNGVersion in tags or bool(tags.get(ExifTags.Base.NewSubfileType, 0) & 1)


def _decode_large_webp(header: Image.Image, data: bytes) -> Image.Image:
    """OpenCV's decoder gives the same pixels as Pillow's, which holds four full-size copies."""
    pixels = np.asarray(cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED))
    mode, raw_mode = ("RGBA", "BGRA") if pixels.shape[2] == 4 else ("RGB", "BGR")
    image = Image.frombuffer(mode, header.size, pixels, "raw", raw_mode, 0, 1)
    image.format, image.info = header.format, header.info
    return image


def _decode_without_end_marker(data: bytes) -> Image.Image:
    """Decode a JPEG that lacks its EOI marker. It is complete if padding does not affect its pixels."""
    data = data.removesuffix(b"\xff")  # Half of the marker.
    first, second = (Image.open(io.BytesIO(data + filler * 64 + b"\xff\xd9")) for filler in (b"\x00", b"\xb5"))
    if first.tobytes() != second.tobytes() or (first.info.get("progressive") and not _is_in_last_scan(data)):
        raise OSError("the JPEG scan data is truncated")
    return first


def _is_in_last_scan(data: bytes) -> bool:
    """The last scan of a progressive JPEG refines the lowest bit of the luma AC coefficients (component 1)."""
    header = data[data.rindex(b"\xff\xda") + 4 :]
    return header[:2] == b"\x01\x01" and header[4] == 63 and header[5] & 15 == 0


def _to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips high-bit-depth grayscale to white.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = next((level for level in (1, 255, 65535) if values.max() <= level), values.max())
        white = 65535 if image.mode.startswith("I;16") else white
        image = Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    color = image.convert({"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB"))
    if profile:
        with contextlib.suppress(ImageCms.PyCMSError):  # Viewers ignore a broken profile too.
            color = (
                ImageCms.profileToProfile(color, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
                or color
            )
    if color.mode != "RGB":
        color = color.convert("RGB")
    return Image.composite(color, Image.new("RGB", color.size, "white"), alpha) if alpha else color
