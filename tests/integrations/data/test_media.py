import numpy as np
import pytest

from astra_fx.integrations.data.media import IMAGE_MODALITY, MediaFile

Image = pytest.importorskip("PIL.Image")
GRAY_LEVELS = np.arange(256, dtype=np.uint8).reshape(16, 16)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("16-bit.png", GRAY_LEVELS.astype(np.uint16) * 257),
        ("float.tiff", GRAY_LEVELS.astype(np.float32) / 255),
        ("transparent.png", np.stack([0 * GRAY_LEVELS] * 3 + [255 - GRAY_LEVELS], -1)),
    ],
)
def test_load_image_converts_16_bit_float_and_transparent_pixels(tmp_path, name, pixels):
    Image.fromarray(pixels).save(tmp_path / name)
    np.testing.assert_allclose(
        np.asarray(MediaFile(tmp_path / name).load_image())[..., 0].astype(int), GRAY_LEVELS, atol=1
    )


def test_list_records_counts_unsupported_files(tmp_path):
    Image.fromarray(GRAY_LEVELS).save(tmp_path / "a.JFIF")
    (tmp_path / "b.raw3").touch()
    notes = []
    assert [fields["image"] for _, fields in IMAGE_MODALITY.list_records(tmp_path, notes)] == ["a.JFIF"]
    assert notes[0].endswith("1 .raw3")
