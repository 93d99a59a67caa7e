"""An image that is over a limit is refused before its file is in memory."""

import struct
import tarfile
import tracemalloc

import pytest
from PIL import Image

from aloader import DataError, ImageFolder, TarShards


def write_bmp(file, side):
    """A sparse one. The result is its length."""
    start, length = file.tell(), 54 + side * side * 3
    file.write(b"BM" + struct.pack("<IHHI", 0, 0, 0, 54))
    file.write(struct.pack("<IiiHHIIiiII", 40, side, side, 1, 24, 0, 0, 0, 0, 0, 0))
    file.truncate(start + length)
    return length


def assert_refused_in_little_memory(dataset, cause):
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=cause):
            dataset[0]
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("side", "cause"), [(10_000, "more than 89,478,485 pixels"), (32_000, "3,072,000,054 bytes")]
)
def test_a_file_over_a_limit(tmp_path, side, cause):
    with open(tmp_path / "a.bmp", "wb") as file:
        write_bmp(file, side)
    assert_refused_in_little_memory(ImageFolder(tmp_path), rf"a\.bmp.*{cause}")


def test_a_long_file_that_is_no_image(tmp_path):
    with open(tmp_path / "a.jpg", "wb") as file:
        file.truncate(300 << 20)
    assert_refused_in_little_memory(ImageFolder(tmp_path), "none of JPEG")


def test_a_member_of_a_tar(tmp_path):
    with open(tmp_path / "a.tar", "wb") as file:
        file.seek(512)
        header = tarfile.TarInfo("0.bmp")
        header.size = write_bmp(file, 10_000)
        file.truncate(512 + header.size + -header.size % 512 + 1024)
        file.seek(0)
        file.write(header.tobuf())
    assert_refused_in_little_memory(TarShards(tmp_path / "a.tar"), r"0\.bmp.*89,478,485 pixels")


def test_a_long_file_within_the_limits_is_read(tmp_path):
    Image.new("RGB", (2400, 2400), "blue").save(tmp_path / "a.tiff")
    assert ImageFolder(tmp_path, 1)[0]["image"].tolist() == [[[0, 0, 255]]]
