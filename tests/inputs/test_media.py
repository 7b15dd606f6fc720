import struct
import wave
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.support import model, write
from trtready.errors import InputError
from trtready.graph import Claim, dtypes
from trtready.inputs.reader import Reader
from trtready.inputs.signature import Signature
from trtready.options import Options
from trtready.report.findings import ShapeRange

ORANGE = (255, 128, 0)
RATE = Claim(dtypes.INT64, ())


def read(paths, shape, dtype=dtypes.FLOAT, norm="raw", others=None, **more):
    signature = Signature({"x": Claim(dtype, shape), **(others or {})}, **more)
    return [feed.arrays for feed in Reader(Options(inputs=paths, image_norm=norm), signature).feeds()]


def only(*arguments, **keywords):
    (arrays,) = read(*arguments, **keywords)
    return arrays["x"]


def picture(path, colour=ORANGE, mode="RGB", size=(20, 12), **saving):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(path, **saving)
    return path


def wav(path, data, width=2, channels=1, rate=16000):
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes(data)
    return path


def pcm(*samples):
    return np.array(samples, "<i2").tobytes()


@pytest.mark.parametrize(
    ("norm", "want"),
    [
        ("raw", ORANGE),
        ("Unit", (1, 128 / 255, 0)),
        ("signed", (1, 1 / 255, -1)),
        ("imagenet", (0.515 / 0.229, (128 / 255 - 0.456) / 0.224, -0.406 / 0.225)),
        ("[1, 0, 0.5] / [0.5, 1, 0.25]", (0, 128 / 255, -2)),
        (((1, 0, 0.5), 0.5), (0, 256 / 255, -1)),
        ("128/64", (127 / 64, 0, -2)),
    ],
)
def test_scaling(tmp_path, norm, want):
    assert np.allclose(only(picture(tmp_path / "a.png"), (1, 3, 8, 8), norm=norm)[0, :, 5, 5], want, atol=1e-5)


@pytest.mark.parametrize("norm", ["imagnet", "0.5", "0.5/0", "nan/1", "1/2/3"])
def test_a_wrong_scaling_is_refused(norm):
    with pytest.raises(InputError, match="--image-norm"):
        Options(image_norm=norm)


def test_only_uint8_needs_no_scaling(tmp_path):
    path = picture(tmp_path / "a.png")
    assert only(path, (1, 8, 6, 3), dtypes.UINT8, None)[0, 7, 5].tolist() == list(ORANGE)
    with pytest.raises(InputError, match="give --image-norm"):
        read(path, (1, 3, 8, 8), norm=None)
    with pytest.raises(InputError, match="takes raw pixels"):
        read(path, (1, 3, 8, 8), dtypes.UINT8, "unit")
    with pytest.raises(InputError, match="is for 3 channels"):
        read(path, (1, 1, 8, 8), norm="imagenet")


@pytest.mark.parametrize(
    ("shape", "pixel", "want"),
    [
        ((2, 3, 8, 6), np.s_[1, :, 0, 0], ORANGE),
        ((3, 8, 6), np.s_[:, 0, 0], ORANGE),
        ((8, 6, 3), np.s_[0, 0], ORANGE),
        ((1, 8, 6, 4), np.s_[0, 0, 0], (*ORANGE, 255)),
        ((1, 1, 8, 6), np.s_[0, :, 0, 0], (151,)),
    ],
)
def test_layouts(tmp_path, shape, pixel, want):
    array = only(picture(tmp_path / "a.png"), shape)
    assert array.shape == shape and tuple(array[pixel]) == want


@pytest.mark.parametrize("shape", [(1, 784), (1, 3, 8, 3), (2, 80, 300), (1, 3, 16, 8, 8)])
def test_an_unclear_layout_is_refused(tmp_path, shape):
    with pytest.raises(InputError, match="no clear axis"):
        read(picture(tmp_path / "a.png"), shape)


@pytest.mark.parametrize(
    ("name", "mode", "colour", "want"),
    [
        ("a.png", "RGBA", (9, 9, 9, 0), (255, 255, 255)),
        ("a.png", "LA", (70, 255), (70, 70, 70)),
        ("a.png", "I;16", 257 * 100, (100, 100, 100)),
        ("a.tif", "I;16B", 257 * 100, (100, 100, 100)),
        ("a.png", "1", 1, (255, 255, 255)),
        ("a.gif", "P", ORANGE, ORANGE),
        ("a.JPG", "CMYK", (0, 127, 255, 0), ORANGE),
        ("a.webp", "RGB", ORANGE, ORANGE),
    ],
)
def test_pictures_as_people_have_them(tmp_path, name, mode, colour, want):
    assert np.allclose(only(picture(tmp_path / name, colour, mode, lossless=True), (8, 8, 3)), want, atol=2)


def test_a_picture_is_turned_upright_and_cropped_about_its_centre(tmp_path):
    pixels = np.arange(48, dtype=np.uint8).reshape(6, 8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(only(tmp_path / "a.png", (1, 1, 6, 6))[0, 0], np.rot90(pixels, -1)[1:7])


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_a_huge_picture_is_refused_by_its_header(tmp_path, side):
    content = bytearray(picture(tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(InputError, match="million pixels"):
        read(tmp_path / "a.png", (1, 3, 8, 8))


def test_a_file_that_is_cut_or_damaged_gets_one_line(tmp_path):
    random = np.random.default_rng(0)
    for path, shape in ((picture(tmp_path / "a.png"), (3, 8, 8)), (wav(tmp_path / "a.wav", pcm(1, 2, 3)), (1, 8))):
        whole, refused = path.read_bytes(), 0
        for at in range(len(whole)):
            for content in (whole[:at], whole[:at] + random.bytes(1) + whole[at + 1 :]):
                path.write_bytes(content)
                try:
                    assert only(path, shape).shape == shape
                except InputError as error:
                    refused += 1
                    assert path.name in str(error) and "\n" not in str(error)
        assert refused > 40


def test_a_folder_is_read_in_order_without_its_litter(tmp_path):
    for name, grey in (("dog/a.png", 3), ("cat/b.png", 2), ("cat/a.png", 1), (".thumbnails/a.png", 9)):
        picture(tmp_path / name, grey, "L")
    for name in ("labels.json", "cat/._a.png", "cat/Thumbs.db", "cat/notes.txt"):
        (tmp_path / name).write_text("{}")
    assert [arrays["x"].max() for arrays in read(tmp_path, (1, 1, 8, 8))] == [1, 2, 3]
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "a.heic").touch()
    with pytest.raises(InputError, match=r"no inputs, only files such as a\.heic"):
        read(tmp_path / "other", (1, 1, 8, 8))


def test_further_inputs_go_with_every_picture(tmp_path):
    others = {"size": Claim(dtypes.INT64, (2,))}
    paths = [picture(tmp_path / name) for name in ("a.png", "b.png")]
    with pytest.raises(InputError, match="give the others with --set"):
        read(paths, (3, 8, 8), others=others)
    np.save(tmp_path / "size", [12, 20])
    assert [arrays["size"].tolist() for arrays in read(tmp_path, (3, 8, 8), others=others)] == [[12, 20]] * 2


def test_pictures_that_are_named_after_inputs_are_taken_together(tmp_path):
    others = {"y": Claim(dtypes.FLOAT, (1, 8, 8))}
    for grey, name in enumerate(("0/x.png", "0/y.png", "1/x.png", "1/y.png")):
        picture(tmp_path / name, grey, "L")
    assert [(a["x"].max(), a["y"].max()) for a in read(tmp_path, (1, 8, 8), others=others)] == [(0, 1), (2, 3)]
    (tmp_path / "0/y.png").unlink()
    with pytest.raises(InputError, match="no value for the input 'y'"):
        read(tmp_path, (1, 8, 8), others=others)


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_every_width_of_sample_has_the_same_scale(tmp_path, width):
    top = 1 << (8 * width - 1)
    samples = (value + (top if width == 1 else 0) for value in (-top, top // 2, 0))
    path = wav(tmp_path / "a.wav", b"".join(s.to_bytes(width, "little", signed=width > 1) for s in samples), width)
    assert only(path, (1, 4)).tolist() == [[-1, 0.5, 0, 0]]
    assert only(path, (3,), dtypes.INT16).tolist() == [-32768, 16384, 0]


def test_stereo_is_mixed_unless_the_model_has_two_channels(tmp_path):
    path = wav(tmp_path / "a.wav", pcm(2, 4, 10, 20, 0, 2, 9, 9), channels=2)
    assert only(path, (1, 1, 3), dtypes.INT16).tolist() == [[[3, 15, 1]]]
    assert only(path, (1, 2, 3), dtypes.INT16).tolist() == [[[2, 10, 0], [4, 20, 2]]]
    assert only(path, (1, 3, 2), dtypes.INT16).tolist() == [[[2, 4], [10, 20], [0, 2]]]
    with pytest.raises(InputError, match="no plain samples"):
        read(path, (1, 80, 3000))


def test_audio_keeps_its_length_inside_the_profile(tmp_path):
    for length in (2, 5, 9):
        wav(tmp_path / f"{length}.wav", pcm(*range(length)))
    found = read(tmp_path, ("b", "n"), profiles=lambda: [{"x": ShapeRange([1, 4], [2, 6], [8, 7])}])
    assert [arrays["x"].shape for arrays in found] == [(1, 4), (1, 5), (1, 7)]


def test_the_extensible_header_is_read_and_floats_are_refused(tmp_path):
    def extensible(kind):
        form = struct.pack("<HHIIHHHHIH", 0xFFFE, 1, 16000, 64000, 4, 32, 22, 32, 4, kind)
        form += bytes.fromhex("000000001000800000aa00389b71")
        body = b"WAVEfmt " + struct.pack("<I", 40) + form + b"data" + struct.pack("<Ii", 4, 1 << 30)
        (tmp_path / "a.wav").write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
        return tmp_path / "a.wav"

    assert only(extensible(1), (1, 3)).tolist() == [[0.5, 0, 0]]
    with pytest.raises(InputError, match="float or compressed samples: convert it"):
        read(extensible(3), (1, 3))


def test_the_sample_rate_is_the_files_own(tmp_path):
    path = wav(tmp_path / "a.wav", pcm(1), rate=8000)
    assert read(path, (1, 4), others={"sr": RATE})[0]["sr"] == 8000
    np.save(tmp_path / "sr", 16000)
    for paths, stated in (
        (tmp_path, {"others": {"sr": RATE}}),
        (path, {"optional": {"sr": RATE}, "fixed": {"sr": np.array(16000)}}),
        (path, {"metadata": {"sample_rate": "16000"}}),
    ):
        with pytest.raises(InputError, match="sampled at 8000 Hz, and the model is to run at 16000"):
            read(paths, (1, 4), **stated)


def test_a_dynamic_model_gives_pictures_their_size(prepare, tmp_path):
    picture(tmp_path / "photos/a.jpg", size=(333, 111))
    proto = model("(float[b,3,h,w] x) => (float[] y) { y = SpaceToDepth<blocksize=8>(x) }")
    options = {"inputs": tmp_path / "photos", "image_norm": "unit", "build": False}
    report = prepare(proto, dim={"h": (8, 16, 64), "w": 24}, **options)
    assert "Pictures for 'x' are scaled and cropped to [1, 3, 16, 24]." in report.notes
    assert "photos/a.jpg" in [comparison.inputs for comparison in report.comparisons]
    assert "given/photos/a.jpg" in report.hashes
    assert prepare(proto, **options).stage("repair_check").status == "passed"


def test_audio_for_a_model_whose_rate_is_set(cli, tmp_path):
    path = write(model("(float[1,n] x, int64 sr) => (float[] y) { r = Cast<to=1>(sr) \n y = Div(x, r) }"))
    wav(tmp_path / "a.wav", pcm(*range(100)))
    assert cli("check", path, "--inputs", "a.wav", "--set", "sr=16000").status == 0
    assert cli("check", path, "--inputs", "a.wav", "--set", "sr=8000").status == 2


def test_a_linked_folder_is_read_and_a_link_back_up_is_not(tmp_path):
    picture(tmp_path / "elsewhere/a.png", 1, "L")
    picture(tmp_path / "given/own/a.png", 2, "L")
    (tmp_path / "given/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "given/up").symlink_to(tmp_path)
    assert [arrays["x"].max() for arrays in read(tmp_path / "given", (1, 1, 8, 8))] == [1, 2]
