"""The reader shows what a player shows: the right stream, timeline, orientation, crop, colour and alpha."""

import io
import struct
import unicodedata
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

import freezeframe
from freezeframe.core.errors import MediaError
from freezeframe.datasets import Source
from freezeframe.datasets.opening import open_split
from freezeframe.media import decoding, packets, pictures
from freezeframe.media.decoding import recording_date
from freezeframe.media.frames import uniform_positions
from freezeframe.media.reading import Reader
from tests import videos
from tests.videos import decode, numbered, numbers_in, write

MIDDLES = uniform_positions(4)[0]
B_FRAMES = {"g": "12", "bf": "2", "sc_threshold": "1000000000"}
COLOURS = np.array([(200, 40, 40), (40, 170, 60), (40, 60, 200), (220, 170, 130), (30, 30, 30), (225, 225, 225)])
PATCHES = COLOURS.astype(np.uint8)[None].repeat(32, axis=0).repeat(16, axis=1)


def colours_in(path):
    return decode(str(path), [0.5])[0, 16, 8::16].astype(int)


def every_frame(path, count):
    return numbers_in(decode(str(path), (np.arange(count) + 0.5) / count))


@pytest.mark.parametrize("strategy", ["buffered", "seeked"])
@pytest.mark.parametrize(("suffix", "codec"), [("ts", "libx264"), ("ts", "mpeg2video"), ("mpg", "mpeg2video")])
@pytest.mark.parametrize(
    ("lengths", "starts"),
    [((40, 40), (0, 0)), ((40, 40), (9000, 0)), ((30, 50), (0, 36000)), ((4, 300, 20), (0, 0, 290))],
    ids=["restarts", "goes back", "leaps", "short first"],
)
def test_joined_recordings_play_one_after_another(tmp_path, monkeypatch, strategy, suffix, codec, lengths, starts):
    videos.force_strategy(strategy, monkeypatch)
    joined = tmp_path / f"joined.{suffix}"
    total = sum(lengths)
    for first, length, start in zip(np.cumsum([0, *lengths]), lengths, starts):
        frames = map(numbered, range(first, first + length))
        times = list(range(start, start + length))
        part = write(tmp_path / f"part.{suffix}", frames, codec, times=times, options=B_FRAMES)
        with joined.open("ab") as file:
            file.write(part.read_bytes())
    assert decoding.duration(str(joined)) == pytest.approx(total / 10, abs=0.15)
    np.testing.assert_allclose(every_frame(joined, total), range(total), atol=1)
    np.testing.assert_allclose(numbers_in(decode(str(joined), MIDDLES)), (MIDDLES * total).astype(int), atol=1)


@pytest.mark.parametrize("muxer", [{}, {"mpegts_pmt_start_pid": "4200", "mpegts_service_id": "7"}])
def test_recordings_joined_with_other_stream_ids_are_named(tmp_path, muxer):
    parts = [write(tmp_path / "a.ts", 40), write(tmp_path / "b.ts", 40, muxer={"mpegts_start_pid": "768", **muxer})]
    Path("joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    with pytest.raises(MediaError, match="different stream ids"):
        decode("joined.ts", MIDDLES)


def test_a_long_stream_with_continuous_timestamps_is_not_scanned(tmp_path, monkeypatch):
    videos.force_strategy("seeked", monkeypatch)
    monkeypatch.delattr(packets.PacketIndex, "__init__")
    path = write(tmp_path / "a.ts", 4000, options={"g": "20", "preset": "ultrafast"})
    assert numbers_in(decode(str(path), MIDDLES)) == [500, 1500, 2500, 3500]


@pytest.fixture(scope="module")
def xvid(tmp_path_factory):
    return write(tmp_path_factory.mktemp("xvid") / "a.avi", 150, "mpeg4", options={**B_FRAMES, "qscale": "2"})


@given(wanted=st.lists(st.integers(0, 149), min_size=1, max_size=6))
def test_open_gops_in_an_avi_give_the_frames_of_a_sequential_decode(xvid, wanted):
    assert numbers_in(decode(str(xvid), [(number + 0.5) / 150 for number in wanted])) == wanted


@pytest.mark.parametrize("strategy", ["buffered", "seeked"])
@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.ts", "libx264"), ("a.avi", "mpeg4")]
)
def test_reading_a_video_in_pieces_demuxes_in_proportion_to_its_length(tmp_path, monkeypatch, strategy, name, codec):
    real = packets.demux
    demuxed = []

    def counted(container, stream):
        for packet in real(container, stream):
            demuxed[-1] += 1
            yield packet

    monkeypatch.setattr(packets, "demux", counted)
    for count in (300, 3000):
        videos.force_strategy(strategy, monkeypatch)
        path = write(tmp_path / name, count, codec, options={**B_FRAMES, "preset": "ultrafast"})
        demuxed.append(0)
        for first in range(0, count, 100):
            wanted = list(range(first, first + 100, 10))
            assert numbers_in(decode(str(path), [(number + 0.5) / count for number in wanted])) == wanted
    assert demuxed[1] < 12 * demuxed[0]


@pytest.mark.parametrize("strategy", ["buffered", "seeked"])
@pytest.mark.parametrize("repeated", [2, 40])
def test_equal_timestamps_keep_the_timing_of_the_rest(tmp_path, monkeypatch, strategy, repeated):
    videos.force_strategy(strategy, monkeypatch)
    times = [*range(50), *range(550, 600)]  # A screen recording that stood still for most of its minute.
    with av.open(str(write(tmp_path / "a.mkv", 100, times=times, options={"bf": "0"}))) as source:
        path = tmp_path / "equal.mkv"
        with av.open(str(path), "w") as copy:
            stream = _stream_like(copy, source.streams.video[0])
            for number, packet in enumerate(packets.demux(source, source.streams.video[0])):
                if number == repeated:
                    packet.pts -= 100  # This is the previous frame's PTS, in milliseconds.
                packet.dts = packet.pts
                packet.stream = stream
                copy.mux(packet)
    assert decoding.duration(str(path)) == pytest.approx(60, abs=0.2)
    assert numbers_in(decode(str(path), [0.01, 0.3, 0.7, 0.99])) == [6, 49, 49, 94]


def _stream_like(container, template):
    if hasattr(container, "add_stream_from_template"):
        return container.add_stream_from_template(template)
    return container.add_stream(template=template)


def damage(path, numbers):
    with av.open(str(path)) as container:
        places = [(packet.pos, packet.size) for packet in packets.demux(container, container.streams.video[0])]
    data = bytearray(path.read_bytes())
    for start, size in (places[number] for number in numbers):
        data[start : start + size] = b"\xff" * size
    path.write_bytes(data)


@pytest.mark.parametrize("strategy", ["buffered", "seeked"])
@pytest.mark.parametrize("packet", [0, 25, 30, 79], ids=["first", "between", "keyframe", "last"])
def test_one_damaged_packet_costs_only_the_frames_near_it(tmp_path, monkeypatch, strategy, packet):
    videos.force_strategy(strategy, monkeypatch)
    path = write(tmp_path / "a.mp4", 80, options={"g": "10", "bf": "0", "sc_threshold": "0"})
    damage(path, [packet])
    found = every_frame(path, 80)
    spoiled = range(packet, packet // 10 * 10 + 10)
    assert [n for n in range(80) if found[n] != n and n not in spoiled] == []
    assert decode(str(path), [(packet + 0.5) / 80]).any()


def test_a_file_that_is_damaged_for_long_is_refused(tmp_path):
    path = write(tmp_path / "a.mp4", 80, options={"g": "10", "bf": "0"})
    damage(path, range(40, 80))
    with pytest.raises(MediaError, match=r"damaged around 7\.0 s"):
        decode(str(path), MIDDLES)


@pytest.mark.parametrize("reader", ["pyav", "decord"])
@pytest.mark.parametrize(
    ("suffix", "codec", "stills"), [("mp4", "mjpeg", 1), ("mkv", "libx264", 1), ("mov", "mjpeg", 3)]
)
def test_a_still_before_the_video_is_skipped(tmp_path, reader, suffix, codec, stills):
    if reader == "decord":
        pytest.importorskip("decord")
    with av.open(str(tmp_path / f"a.{suffix}"), "w") as container:
        cover = container.add_stream(codec, rate=10)
        video = container.add_stream("libx264", rate=10)
        cover.pix_fmt = "yuvj420p"
        for stream in (cover, video):
            stream.height, stream.width = numbered(0).shape[:2]
        for stream, numbers in ((cover, [999] * stills), (video, range(80))):
            for number in numbers:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(numbered(number), format="rgb24")))
            container.mux(stream.encode(None))
    assert numbers_in(Reader(reader).read(f"a.{suffix}", MIDDLES)) == [10, 30, 50, 70]


@pytest.mark.parametrize("clockwise", [0, 90, 180, 270])
def test_a_mirroring_display_matrix(tmp_path, clockwise):
    stored = [np.ascontiguousarray(np.rot90(numbered(n), clockwise // 90)[:, ::-1]) for n in range(40)]
    videos.set_rotation(write(tmp_path / "a.mp4", stored), clockwise, mirrored=True)
    assert numbers_in(decode("a.mp4", MIDDLES)) == [5, 15, 25, 35]


def with_bars(count):
    """Numbered frames of 96 x 48, off the centre of frames of 128 x 96."""
    return [np.pad(numbered(number), [(32, 16), (8, 24), (0, 0)]) for number in range(count)]


def add_to_sample_entry(path, box):
    data = bytearray(path.read_bytes())
    moov = data.rindex(b"moov")
    for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        at = data.index(name, moov) - 4
        data[at : at + 4] = (int.from_bytes(data[at : at + 4], "big") + len(box)).to_bytes(4, "big")
    at = data.index(b"avcC", moov) - 4
    path.write_bytes(data[:at] + box + data[at:])


def element(name, content):
    """One of Matroska's."""
    return bytes.fromhex(name) + (len(content) | 1 << 56).to_bytes(8, "big") + content


def write_matroska(codec, frame, video, more=b""):
    """A file of one frame, with those elements in its track."""
    track = element("d7", b"\1") + element("83", b"\1") + element("86", codec) + element("e0", video) + more
    cluster = element("1f43b675", element("e7", b"\0") + element("a3", b"\x81\0\0\x80" + frame))
    header = element("1a45dfa3", element("4282", b"matroska"))
    Path("a.mkv").write_bytes(header + element("18538067", element("1654ae6b", element("ae", track)) + cluster))


@pytest.mark.parametrize("side", [None, 24])
def test_a_clean_aperture_crops_the_frame(tmp_path, side):
    clap = struct.pack(">I4s4Ii3I", 40, b"clap", 96, 1, 96, 2, -8, 1, 8, 1)
    add_to_sample_entry(write(tmp_path / "a.mov", with_bars(8)), clap)
    frames = decode("a.mov", MIDDLES, side)
    assert frames.shape[1:3] == (side or 48, 2 * (side or 48))
    assert numbers_in(frames) == [1, 3, 5, 7]


def test_matroskas_pixel_crop(tmp_path):
    jpeg = io.BytesIO()
    Image.fromarray(with_bars(78)[77]).save(jpeg, "JPEG")
    sizes = {"b0": 128, "ba": 96, "54bb": 32, "54aa": 16, "54cc": 8, "54dd": 24}
    write_matroska(b"V_MJPEG", jpeg.getvalue(), b"".join(element(name, bytes([size])) for name, size in sizes.items()))
    frames = decode("a.mkv", [0.5])
    assert frames.shape == (1, 48, 96, 3)
    assert numbers_in(frames) == [77]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize(("profile", "compatibility"), [(5, 0), (8, 4), (10, 0), (10, 1)])
def test_dolby_vision_is_refused_unless_it_has_a_usual_picture_under_it(tmp_path, name, profile, compatibility):
    kind = b"dvcC" if profile < 8 else b"dvvC"
    record = bytes([1, 0, profile << 1, 0x0D, compatibility << 4]).ljust(24, b"\0")
    path = write(tmp_path / "a.mp4", [numbered(7)], pix_fmt="yuv420p10le")
    with av.open(str(path)) as container:
        setup = element("63a2", container.streams.video[0].codec_context.extradata)
        frame = bytes(next(container.demux()))
    add_to_sample_entry(path, struct.pack(">I4s", 32, kind) + record)
    mapping = element("41e4", element("41e7", kind) + element("41ed", record))
    write_matroska(b"V_MPEG4/ISO/AVC", frame, element("b0", b"\x60") + element("ba", b"\x30"), setup + mapping)
    if compatibility:
        assert numbers_in(decode(name, [0.5])) == [7]
    else:
        with pytest.raises(MediaError, match=f"Dolby Vision profile {profile}"):
            decode(name, [0.5])


def write_signal(path, signal, luma_weights, full_range, tags):
    """Stores RGB signal values (H, W, 3) from 0 to 1 as 10-bit YCbCr, by the standards' own formulas."""
    red, blue = luma_weights
    luma = signal @ [red, 1 - red - blue, blue]
    chroma = [(signal[..., 2] - luma) / (2 - 2 * blue), (signal[..., 0] - luma) / (2 - 2 * red)]
    spans = (1023, 1023) if full_range else (876, 896)
    planes = [(0 if full_range else 64) + spans[0] * luma, *(512 + spans[1] * part for part in chroma)]
    frame = av.VideoFrame(signal.shape[1], signal.shape[0], "yuv444p10le")
    for plane, values in zip(frame.planes, planes):
        padded = np.pad(values, [(0, 0), (0, plane.line_size // 2 - frame.width)])
        plane.update(padded.round().astype("<u2").tobytes())
    with av.open(str(path), "w") as container:
        options = {"qp": "0", "x264-params": f"{tags}:fullrange={'on' if full_range else 'off'}"}
        stream = container.add_stream("libx264", rate=10, options=options)
        stream.width, stream.height, stream.pix_fmt = frame.width, frame.height, "yuv444p10le"
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("matrix", "weights"), [("bt709", (0.2126, 0.0722)), ("smpte170m", (0.299, 0.114))])
def test_range_and_matrix_are_the_files_own(tmp_path, full_range, matrix, weights):
    path = write_signal(tmp_path / "a.mkv", PATCHES / 255, weights, full_range, f"colormatrix={matrix}")
    np.testing.assert_allclose(colours_in(path), COLOURS, atol=3)


def test_a_full_range_phone_video_is_not_clipped(tmp_path):
    grey = [np.full((32, 96, 3), 12, np.uint8)]
    path = write(tmp_path / "a.mp4", grey, pix_fmt="yuvj420p", options={"x264-params": "colormatrix=bt709"})
    np.testing.assert_allclose(colours_in(path), 12, atol=2)


@pytest.mark.parametrize("transfer", ["smpte2084", "arib-std-b67", "bt2020-10"])
def test_hdr_and_wide_gamut_come_back_to_their_colours(tmp_path, transfer):
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]  # From BT.2087.
    light = (PATCHES / 255) ** 2.4 @ np.transpose(to_bt2020)
    if transfer == "smpte2084":
        power = (light * 203 / 10_000) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    elif transfer == "arib-std-b67":
        shown = light * 203 / 1000
        scene = shown * (shown @ [0.2627, 0.6780, 0.0593])[..., None] ** (-0.2 / 1.2)
        logarithmic = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)
    else:
        signal = light ** (1 / 2.4)
    tags = f"colorprim=bt2020:colormatrix=bt2020nc:transfer={transfer}"
    found = colours_in(write_signal(tmp_path / "a.mp4", signal, (0.2627, 0.0593), False, tags))
    np.testing.assert_allclose(found, COLOURS, atol=13)  # Tone mapping dims the brightest, to fit highlights.
    np.testing.assert_allclose(found[[0, 1, 2, 4]], COLOURS[[0, 1, 2, 4]], atol=4)


def black_on_transparent():
    """Black ink on the left, and on the right transparent pixels that are black too."""
    rgba = np.zeros((32, 96, 4), np.uint8)
    rgba[:, :32, 3], rgba[:, 32:64, 3] = 255, 128
    return rgba


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tif", "grey.png", "a.mov"])
def test_transparency_shows_white(name):
    if name == "a.mov":
        with av.open(name, "w") as container:
            stream = container.add_stream("qtrle", rate=10)
            stream.height, stream.width, stream.pix_fmt = 32, 96, "argb"
            container.mux(stream.encode(av.VideoFrame.from_ndarray(black_on_transparent(), format="rgba")))
    else:
        Image.fromarray(black_on_transparent()).convert("LA" if name == "grey.png" else "RGBA").save(name)
    np.testing.assert_allclose(colours_in(name)[::2, 0], [0, 127, 255], atol=2)


def test_a_colour_profile_is_applied():
    # sRGB's profile with its red and blue colorants swapped, and another name.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    Image.fromarray(PATCHES[..., ::-1]).save("a.png", icc_profile=swapped)
    np.testing.assert_allclose(colours_in("a.png"), COLOURS, atol=2)
    Image.fromarray(PATCHES).save("damaged.png", icc_profile=swapped[:100])
    np.testing.assert_array_equal(colours_in("damaged.png"), COLOURS)


@pytest.mark.parametrize(("kind", "white"), [(np.float32, 1), (np.float32, 255), (np.int32, 65535)])
def test_32_bit_tiffs_are_scaled(kind, white):
    Image.fromarray((PATCHES[..., 0] / 255 * white).astype(kind)).save("a.tif")
    np.testing.assert_allclose(colours_in("a.tif")[:, 0], COLOURS[:, 0], atol=1)


@pytest.mark.parametrize("name", ["a.heic", "heic.jpg"])
def test_heic(name):
    pillow_heif.from_pillow(Image.fromarray(PATCHES)).save(name, quality=95)
    np.testing.assert_allclose(colours_in(name), COLOURS, atol=6)


def test_avif():
    assert "AVIF" in pictures._register_formats()  # This also lets an older Pillow write AVIF.
    Image.fromarray(PATCHES).save("a.avif", quality=95)
    np.testing.assert_allclose(colours_in("a.avif"), COLOURS, atol=6)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(numbered(77)).save("a.png", exif=exif)
    assert np.array_equal(decode("a.png", [0.5])[0], ImageOps.exif_transpose(Image.open("a.png")))


@pytest.mark.parametrize("exif", [b"<x:xmpmeta/>", b"II*\0\xff\xff\xff\xff", b"MM\0*\0\0\0\x08\0\x09\x01\x12"])
def test_damaged_exif_does_not_cost_the_picture(exif):
    Image.fromarray(numbered(77)).save("a.jpg", exif=b"Exif\0\0" + exif)
    assert numbers_in(decode("a.jpg", [0.5])) == [77]


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_but_not_its_end(progressive):
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    Image.fromarray(noise).save("a.jpg", progressive=progressive)
    data = Path("a.jpg").read_bytes()
    Path("unmarked.jpg").write_bytes(data[:-2])
    assert np.array_equal(decode("unmarked.jpg", [0.5]), decode("a.jpg", [0.5]))
    Path("cut.jpg").write_bytes(data[:-200])
    with pytest.raises(MediaError, match="truncated"):
        decode("cut.jpg", [0.5])


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 3}])
@pytest.mark.parametrize("trailer", ["preview", "noise", "segments", "erased flash"])
def test_a_jpeg_without_its_end_marker_may_have_a_makers_trailer(options, trailer):
    rng = np.random.default_rng(0)
    Image.fromarray(rng.integers(256, size=(64, 64, 3), dtype=np.uint8)).save("a.jpg", **options)
    Image.new("RGB", (8, 8)).save("preview.jpg")
    data, preview = Path("a.jpg").read_bytes(), Path("preview.jpg").read_bytes()
    appended = {
        "preview": preview,
        "noise": b"MAKER\0" + rng.bytes(20_000),
        "segments": b"\xff\xe1\x7f\x00SEFT\xff\xda\0",
        "erased flash": b"\xff" * 999,
    }[trailer]
    Path("trailer.jpg").write_bytes(data[:-2] + appended)
    assert np.array_equal(decode("trailer.jpg", [0.5]), decode("a.jpg", [0.5]))


def test_a_trailer_does_not_hide_that_a_jpeg_is_cut_short():
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)).save("a.jpg")
    data = Path("a.jpg").read_bytes()
    Path("cut.jpg").write_bytes(data[:-500] + data[:300])
    with pytest.raises(MediaError, match="cannot be decoded"):
        decode("cut.jpg", [0.5])


@pytest.mark.parametrize("name", ["a.webp", "a.png", "a.apng"])
def test_an_animated_picture_is_a_video(tmp_path, siglip, name):
    first, *rest = (Image.fromarray(numbered(number)) for number in range(4))
    first.save(name, save_all=True, append_images=rest, duration=[500, 1500, 1000, 1000], lossless=True)
    assert decoding.duration(name) == 4
    assert numbers_in(freezeframe.read_frames(name, 8)) == [0, 1, 1, 1, 2, 2, 3, 3]
    same = write(tmp_path / "a.mkv", [numbered(n) for n in (1, 1, 2, 3)], "ffv1", pix_fmt="bgr0")
    vectors = freezeframe.load(siglip).encode_video([name, same])
    np.testing.assert_allclose(vectors[0], vectors[1], atol=5e-4)  # The two are downscaled by different libraries.


@pytest.mark.parametrize(("on_disk", "in_table"), [("NFD", "NFC"), ("NFC", "NFD")])
@pytest.mark.parametrize("written", ["Málaga/Café/a.mp4", "Málaga/Café/a", "Málaga\\Café\\é.mp4"])
def test_folder_names_match_in_nfc_or_nfd(tmp_path, on_disk, in_table, written):
    folder = tmp_path / unicodedata.normalize(on_disk, "Málaga/Café")
    folder.mkdir(parents=True)
    for name in ("a.mp4", "é.mp4"):
        (folder / unicodedata.normalize(on_disk, name)).touch()
    videos.write_table(tmp_path / "t.csv", [(unicodedata.normalize(in_table, written), "a beach")])
    assert Path(open_split(Source(path="t.csv"), "train").path(0)).is_file()


def test_recording_dates(tmp_path):
    exif = Image.Exif()
    exif[0x8769] = {0x9003: "2019:07:04 23:59:00"}
    Image.fromarray(PATCHES).save("a.jpg", exif=exif)
    write(tmp_path / "a.mp4", 2, prepare=lambda s: s.container.metadata.update(creation_time="2021-03-05T12:00:00Z"))
    write(tmp_path / "undated.mp4", 2)
    assert [recording_date(name) for name in ("a.jpg", "a.mp4", "undated.mp4")] == ["2019-07-04", "2021-03-05", ""]


@pytest.mark.parametrize("preview", [False, True])
@pytest.mark.parametrize(
    ("name", "starts"),
    [("a.mp4", (0, 0)), ("late.mkv", (8, 8)), ("audio first.mp4", (3, 0)), ("a.ts", (5, 4)), ("joined.ts", (0, 0))],
)
def test_a_transcoded_clip_has_the_frames_and_audio_of_its_segment(tmp_path, name, starts, preview):
    if name == "joined.ts":
        parts = [videos.write_with_tones(tmp_path / f"{first}.ts", 60, first) for first in (0, 60)]
        Path(name).write_bytes(b"".join(part.read_bytes() for part in parts))
    else:
        videos.write_with_tones(tmp_path / name, 120, 0, *starts)
    Path("out.mp4").touch()
    for start in (1, 5, 9):
        decoding.transcode(name, start, start + 3, "out.mp4", preview)
        assert numbers_in(videos.decode_all("out.mp4")) == list(range(10 * start, 10 * start + 30))
        assert videos.pitches_in("out.mp4") == [400 + 200 * second for second in range(start, start + 3)]
    assert decoding.stream_facts(name).has_plain_timeline == (name == "a.mp4")


def test_anamorphic_pixels_and_odd_sizes_can_be_transcoded(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    write(tmp_path / "a.mkv", [numbered(n, 49, 97) for n in range(20)], pix_fmt="yuv444p", prepare=widen)
    Path("out.mp4").touch()
    decoding.transcode("a.mkv", 1, 99, "out.mp4", False)
    frames = videos.decode_all("out.mp4")
    assert frames.shape == (10, 50, 194, 3)
    assert numbers_in(frames) == list(range(10, 20))
