"""Images as users keep them: their forms, their files, and their places in a prompt."""

import base64
import io
import json
import shutil
import struct
import threading
import zlib
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import datasets
import numpy as np
import pytest
from PIL import Image, ImageCms

from asyncrl import ConfigError, Prompt, load_rows
from asyncrl.data.image_columns import folder_of
from asyncrl.data.image_files import read_image
from asyncrl.data.image_parts import images_of, is_remote, without_images
from asyncrl.data.sources import fingerprint
from tests.helpers.vision import data_url, picture, saved

PICTURE = picture(0, 64, 32)
GREY = PICTURE.convert("L")


def seen(source, folder="", **options):
    file = read_image(source, folder, **options)
    file.check()
    image = file.decode()
    assert (image.mode, image.size) == ("RGB", file.size())
    return np.asarray(image, int)


def assert_looks_like(source, expected, tolerance=0):
    assert np.abs(seen(source) - np.asarray(expected.convert("RGB"))).mean() <= tolerance


def seen_in(row):
    return [seen(each, folder_of(row)).tolist() for each in images_of(Prompt()(row))]


@pytest.mark.parametrize(
    "source",
    [
        PICTURE,
        np.asarray(PICTURE),
        saved(PICTURE),
        {"bytes": saved(PICTURE), "path": "elsewhere.png"},
        {"type": "image_url", "image_url": {"url": data_url(PICTURE)}},
        data_url(PICTURE),
        base64.encodebytes(saved(PICTURE)).decode(),
        saved(PICTURE.quantize(), "GIF", save_all=True, append_images=[picture(1, 64, 32)]),
        saved(PICTURE, "BMP"),
        saved(PICTURE, "TIFF"),
        saved(PICTURE, "WEBP", lossless=True),
    ],
    ids=range(11),
)
def test_every_form_gives_the_same_pixels(source):
    assert seen_in({"prompt": "?", "image": source}) == [np.asarray(PICTURE).tolist()]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (5, "TRANSPOSE"), (6, "ROTATE_90"), (8, "ROTATE_270")],
)
def test_a_photo_is_turned_upright(kind, orientation, stored):
    (exif := Image.Exif())[274] = orientation
    options = {"quality": 100, "subsampling": 0} if kind == "JPEG" else {"lossless": True}
    content = saved(PICTURE.transpose(Image.Transpose[stored]), kind, exif=exif, **options)
    assert_looks_like(content, PICTURE, 1)
    assert_looks_like(Image.open(io.BytesIO(content)), PICTURE, 1)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk_keeps_its_colours(kind):
    assert_looks_like(saved(PICTURE.convert("CMYK"), kind), PICTURE, 2)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_16_bits_are_scaled_and_not_clipped(kind):
    assert_looks_like(saved(Image.fromarray(np.asarray(GREY, np.uint16) * 257), kind), GREY)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_is_transparent_is_white(mode):
    (drawing := Image.new("RGBA", (8, 8))).paste("black", (0, 0, 4, 8))
    (expected := Image.new("RGB", (8, 8), "white")).paste("black", (0, 0, 4, 8))
    assert_looks_like(saved(drawing.convert(mode)), expected)


def test_a_colour_profile_is_applied_and_a_broken_one_ignored():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    assert_looks_like(saved(PICTURE, icc_profile=swapped), Image.merge("RGB", PICTURE.split()[::-1]), 1)
    assert_looks_like(saved(PICTURE, icc_profile=b"broken"), PICTURE)


def png_that_claims(side):
    header = b"IHDR" + struct.pack(">II", side, side) + saved(PICTURE)[24:29]
    return saved(PICTURE)[:12] + header + struct.pack(">I", zlib.crc32(header)) + saved(PICTURE)[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"", "is in no format that can be read"),
        (b"<html>Not found</html>", "is in no format that can be read"),
        (saved(PICTURE, "EPS"), "is in no format that can be read"),
        (saved(PICTURE)[:-40], "is damaged"),
        (saved(picture(0, 256, 256), "JPEG")[:-400], "is damaged"),
        (png_that_claims(10_000), "has more than 80 million pixels"),
        (png_that_claims(100_000), "has more than 80 million pixels"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(ConfigError, match=f"the image {tmp_path}/a.png {cause}"):
        read_image("a.png", str(tmp_path)).check()


def test_an_array_of_a_files_bytes_is_not_taken_for_pixels():
    with pytest.raises(ConfigError, match="an image must be"):
        read_image(np.frombuffer(saved(PICTURE), np.uint8))


def test_a_files_name_may_start_with_a_tilde(tmp_path):
    PICTURE.save(tmp_path / "~a.png")
    assert (seen("~a.png", str(tmp_path)) == PICTURE).all()


def test_stored_bytes_come_before_the_url_that_they_came_from():
    stored = {"bytes": saved(PICTURE), "path": "http://127.0.0.1:1/a.png"}
    assert not is_remote(stored)
    message = {"role": "user", "content": [{"type": "image", **stored}]}
    assert seen_in({"prompt": [message]}) == [np.asarray(PICTURE).tolist()]


def test_a_url_is_fetched_only_on_request(tmp_path):
    PICTURE.save(tmp_path / "a.png")
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        with pytest.raises(ConfigError, match=r"a\.png is on the network; .* --fetch-images"):
            read_image(f"{url}/a.png?key=secret")
        assert not asked
        assert (seen(f"{url}/a.png", fetch=True) == PICTURE).all()
        with pytest.raises(ConfigError, match=r"b\.png cannot be fetched: .*404"):
            read_image(f"{url}/b.png", fetch=True)
        server.shutdown()


PARTS = [{"type": "image", "image": "photos/é 1.png"}, {"type": "text", "text": "?"}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "prompt,Image\r\n?,photos/é 1.png \r\n"),
        ("a.csv", "prompt,image\n?,photos\\é 1.png\n"),
        ("a.csv", "prompt,images\n?,['photos/é 1.png']\n"),
        ("a.jsonl", json.dumps({"prompt": "<image>?", "images": ["./photos/é 1.png"]})),
        ("a.jsonl", json.dumps({"prompt": [{"role": "user", "content": PARTS}]})),
    ],
)
def test_a_path_starts_from_the_data_file_which_may_move(tmp_path, name, text):
    (tmp_path / "data/photos").mkdir(parents=True)
    PICTURE.save(tmp_path / "data/photos/é 1.png")
    (tmp_path / "data" / name).write_text(text, encoding="utf-8-sig")
    rows = load_rows(tmp_path / "data" / name)
    assert seen_in(rows[0]) == [np.asarray(PICTURE).tolist()]
    moved = shutil.move(tmp_path / "data", tmp_path / "moved")
    assert fingerprint(load_rows(moved / name)) == fingerprint(rows)


@pytest.mark.parametrize("how", ["parquet", "folder", "object"])
def test_images_are_read_as_datasets_keeps_them(tmp_path, how):
    data = datasets.Dataset.from_dict({"prompt": ["?", "!"], "images": [[PICTURE, GREY], []]})
    data.to_parquet(tmp_path / "parquet")
    data.save_to_disk(tmp_path / "folder")
    rows = data if how == "object" else load_rows(tmp_path / how)
    assert seen_in(rows[0]) == [np.asarray(each.convert("RGB")).tolist() for each in (PICTURE, GREY)]
    assert Prompt()(rows[1]) == "!"


def test_another_image_is_other_data():
    assert fingerprint([{"image": picture(0)}]) != fingerprint([{"image": picture(1)}])


EMPTY, TEXT = {"type": "image"}, {"type": "text", "text": "?"}


@pytest.mark.parametrize(
    ("prompt", "settings", "expected"),
    [
        ("?", {}, ["##?"]),
        ("<image> or <image>?", {}, ["# or #?"]),
        ([{"role": "user", "content": [EMPTY, TEXT, EMPTY]}], {}, ["#?#"]),
        ("?", {"system": "Look."}, ["Look.", "##?"]),
        ("<image>?", {"template": "{prompt} Like <image>."}, ["#? Like #."]),
    ],
)
def test_a_columns_images_go_where_the_prompt_says(prompt, settings, expected):
    messages = Prompt(**settings)({"prompt": prompt, "images": ["a.png", "b.png"]})
    assert images_of(messages) == ["a.png", "b.png"]
    assert [each["content"] for each in without_images(messages, "#")] == expected


def test_too_few_places_are_refused():
    with pytest.raises(ConfigError, match="places for 1 images, and the row has 2"):
        Prompt()({"prompt": "<image>?", "images": ["a.png", "b.png"]})


def test_a_column_that_names_containers_is_not_shown():
    with pytest.warns(UserWarning, match="'image' holds no images"):
        assert Prompt()({"prompt": "?", "image": "python:3.12"}) == "?"
