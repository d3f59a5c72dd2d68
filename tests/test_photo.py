import io
import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from detector.errors import PhotoError
from detector.media.photo import MAX_BYTES, encode_image, read_photo
from tests.hdr_samples import HLG, PQ, encode_hdr
from tests.samples import EILEEN, portrait

PHOTO = portrait().crop((0, 0, 112, 96))
SHARED_PHOTOS = Path(__file__).parents[2] / "shared" / "photos"


def compute_mean_error(image, expected):
    assert (image.mode, image.size, image.info) == ("RGB", expected.size, {})
    return np.abs(np.asarray(image, float) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "MPO", "HEIF"])
def test_formats_are_read_by_content(image_format, tmp_path):
    path = tmp_path / "été à Paris.JPG"
    path.write_bytes(encode_image(PHOTO, image_format))
    assert compute_mean_error(read_photo(path), PHOTO) < 6


@pytest.mark.parametrize("mode", ["RGBA", "LA", "L", "P", "1", "CMYK"])
def test_modes_become_rgb(mode):
    image = PHOTO.convert(mode)
    assert compute_mean_error(read_photo(encode_image(image, "TIFF")), image) == 0


@pytest.mark.parametrize(("scale", "dtype", "image_format"), [(257, np.uint16, "PNG"), (1 / 255, np.float32, "TIFF")])
def test_high_bit_depth_grayscale_is_scaled_not_clipped(scale, dtype, image_format):
    grayscale = PHOTO.convert("L")
    deep_image = Image.fromarray((np.asarray(grayscale, float) * scale).astype(dtype))
    assert compute_mean_error(read_photo(encode_image(deep_image, image_format)), grayscale) == 0


def encode_hdr_file(pixels, image_format, transfer):
    """Encode 16-bit BT.2020 `pixels`. PNG keeps 16 bits, HEIF and AVIF 10, and TIFF 8."""
    code_points = bytes([9, transfer, 0, 1])
    if image_format == "PNG":
        png, chunk = cv2.imencode(".png", pixels[..., ::-1])[1].tobytes(), b"cICP" + code_points
        return png[:33] + struct.pack(">I8sI", 4, chunk, zlib.crc32(chunk)) + png[33:]
    if image_format == "TIFF":
        image = Image.fromarray((pixels >> 8).astype(np.uint8))
        return encode_image(image, "TIFF", icc_profile=b"cicp\0\0\0\0" + code_points)
    if image_format == "AVIF":
        options = [cv2.IMWRITE_AVIF_DEPTH, 10, cv2.IMWRITE_AVIF_QUALITY, 100]
        avif = cv2.imencode(".avif", pixels[..., ::-1] >> 6, options)[1].tobytes()
        offset = avif.index(b"colrnclx") + 8
        return avif[:offset] + struct.pack(">HH", 9, transfer) + avif[offset + 4 :]
    file, profile = io.BytesIO(), {"color_primaries": 9, "transfer_characteristics": transfer, "matrix_coefficients": 9}
    pillow_heif.encode("RGB;16", pixels.shape[1::-1], pixels.tobytes(), file, quality=-1, chroma=444, **profile)
    return file.getvalue()


@pytest.mark.parametrize("transfer", [PQ, HLG])
@pytest.mark.parametrize(("image_format", "max_error"), [("PNG", 0.1), ("AVIF", 0.5), ("HEIF", 0.5), ("TIFF", 2)])
def test_hdr_still_matches_its_srgb_source(image_format, max_error, transfer):
    source = PHOTO.point(lambda value: value * 0.85)
    assert (
        compute_mean_error(read_photo(encode_hdr_file(encode_hdr(source, transfer), image_format, transfer)), source)
        < max_error
    )


def test_transparency_is_composited_on_white():
    assert read_photo(encode_image(Image.new("RGBA", (30, 30), (0, 0, 0, 0)), "PNG")).getpixel((5, 5)) == (
        255,
        255,
        255,
    )


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "MPO"])
def test_multi_frame_images_decode_to_the_first_frame_with_a_note(image_format, detector):
    data = encode_image(PHOTO, image_format, save_all=True, append_images=[Image.new("RGB", PHOTO.size, "red")])
    assert compute_mean_error(read_photo(data), PHOTO) < 6
    assert any("only the first" in note for note in detector.analyze(data)["notes"]) == (image_format != "MPO")


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "WEBP", "JPEG", "AVIF"])
@pytest.mark.parametrize(("orientation", "stored"), [(1, None), (2, 0), (3, 3), (4, 1), (5, 5), (6, 2), (7, 6), (8, 4)])
def test_exif_orientation_is_applied(image_format, orientation, stored):
    exif = Image.Exif()
    exif[274] = orientation
    data = encode_image(PHOTO if stored is None else PHOTO.transpose(stored), image_format, exif=exif)
    assert compute_mean_error(read_photo(data), PHOTO) < 6
    assert compute_mean_error(read_photo(Image.open(io.BytesIO(data))), PHOTO) < 6


@pytest.mark.filterwarnings("ignore")
@given(st.binary(max_size=60))
def test_damaged_tags_are_ignored(garbage):
    data = encode_image(PHOTO, "JPEG", quality=95, exif=b"Exif\0\0II*\0" + garbage, icc_profile=garbage)
    assert compute_mean_error(read_photo(data), PHOTO) < 6


def test_icc_profile_is_applied():
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    red, blue = profile.index(b"rXYZ"), profile.index(b"bXYZ")
    profile[red], profile[blue] = b"br"  # A color space whose first channel is blue.
    data = encode_image(Image.new("RGB", (30, 30), (255, 0, 0)), "PNG", icc_profile=bytes(profile))
    assert read_photo(data).getpixel((0, 0)) == pytest.approx((0, 0, 255), abs=3)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"quality": 100, "subsampling": 0}])
def test_jpeg_without_end_marker_is_read_but_truncated_scan_data_is_rejected(options):
    data = encode_image(PHOTO, "JPEG", **options)
    assert read_photo(data[:-2]) == read_photo(data[:-1]) == read_photo(data)
    for missing_count in (12, 100, 1000):
        with pytest.raises(PhotoError, match="truncated"):
            read_photo(data[:-missing_count])


def encode_png_with_header_size(width, height):
    data = encode_image(PHOTO, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (encode_image(PHOTO, "TIFF", tiffinfo={50706: b"\1\4\0\0"}), "RAW files, such as DNG"),
        (encode_image(PHOTO, "TIFF", tiffinfo={254: 1}), "RAW files"),
        (b"\xff\x0a" + bytes(40), "JPEG XL"),
        (b"\0\0\0\x0cJXL \r\n\x87\n" + bytes(40), "JPEG XL"),
        (b"%PDF-1.7\n", "not a photo"),
        (b'<svg xmlns="http://www.w3.org/2000/svg"/>', "not a photo"),
        (encode_image(PHOTO, "JPEG")[:1500], "truncated"),
        (encode_image(PHOTO, "PNG")[:1500], "truncated"),
        (encode_image(Image.new("RGB", (2000, 15)), "PNG"), "too small"),
        (encode_image(Image.new("RGB", (10, 10)), "PNG"), "too small"),
        (encode_png_with_header_size(11_000, 11_000), "120 megapixels"),
        (encode_png_with_header_size(60_000, 60_000), "120 megapixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_files_report_the_cause(data, cause):
    with pytest.raises(PhotoError, match=cause):
        read_photo(data)


def test_large_and_missing_files_are_rejected(tmp_path):
    with (tmp_path / "large.jpg").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    for name, cause in (("large.jpg", "50 MB"), ("missing.jpg", "No such file"), ("", "not a file")):
        with pytest.raises(PhotoError, match=cause):
            read_photo(tmp_path / name)


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from(["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP"]),
    st.integers(0, 300),
    st.binary(min_size=1, max_size=8),
)
def test_corruption_decodes_or_raises_photo_error(image_format, offset, garbage):
    data = encode_image(PHOTO, image_format)
    try:
        assert read_photo(data[:offset] + garbage + data[offset + len(garbage) :]).mode == "RGB"
    except PhotoError as error:
        assert str(error).endswith(".")


@pytest.mark.skipif(not SHARED_PHOTOS.is_dir(), reason="the sample camera files are not available")
def test_camera_files_open(detector):
    for path in SHARED_PHOTOS.iterdir():
        if path.is_file() and path.suffix != ".md":
            result = detector.analyze(path)
            assert result["error"] is None and bool(result["faces"]) == (path.stem == "face"), path
    assert (
        compute_mean_error(
            read_photo(SHARED_PHOTOS / "orientation-6.jpg"), read_photo(SHARED_PHOTOS / "orientation-1.jpg")
        )
        < 25
    )


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_a_large_webp_decodes_as_a_small_one_does(mode, monkeypatch):
    image, exif = Image.open(EILEEN).crop((0, 0, 300, 200)).convert(mode), Image.Exif()
    if mode == "RGBA":
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    exif[0x0112] = 6
    data = encode_image(image, "WEBP", exif=exif)
    expected = read_photo(data)
    monkeypatch.setattr("detector.media.photo.WORKING_PIXELS", 1000)
    assert expected.size == (200, 300) and read_photo(data) == expected
    with pytest.raises(PhotoError, match="damaged"):
        read_photo(data[:-200])
