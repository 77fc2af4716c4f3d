import json
import math
import os
import struct
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image

from ssd_detector import UserError, predict, predict_stream
from ssd_detector.inference.video import is_our_video, read_video


def write_video(path, pictures, codec="libx264", *, rate=12, stamps=None, sound=0, options=None):
    """`stamps` are in frames, and `sound` is in seconds."""
    with av.open(str(path), "w", options=options) as container:
        video = container.add_stream(codec, rate, options={"g": "10"})
        video.codec_context.bit_rate = 0 if codec == "libx264" else 2_000_000
        video.codec_context.width, video.codec_context.height = pictures[0].size
        video.codec_context.pix_fmt = {"ffv1": "bgr0", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        audio = container.add_stream("aac", 8000, layout="mono") if sound else None
        for stamp, picture in zip(stamps or range(len(pictures)), pictures, strict=True):
            frame = av.VideoFrame.from_ndarray(np.asarray(picture), format="rgb24")
            frame.pts, frame.time_base = stamp, 1 / Fraction(rate)
            container.mux(video.encode(frame))
        container.mux(video.encode())
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux([*audio.encode(silence), *audio.encode()])
    return path


def read(path):
    """The frames, and the error that follows them."""
    frames = []
    try:
        for frame, pixels in read_video(str(path)):
            frames.append((frame, pixels.permute(1, 2, 0).numpy()))
    except UserError as error:
        return frames, str(error)
    return frames, None


def packet_places(path):
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]


def looks_like(pixels, picture):
    return pixels.shape[1::-1] == picture.size and np.median(np.abs(pixels - np.array(picture, dtype=float))) < 10


@pytest.fixture(scope="module")
def pictures(photo):
    return [photo(seed, (64, 48)) for seed in range(60)]


def test_frames_equal_their_pictures(weights, photo, tmp_path):
    pictures = [photo(seed) for seed in range(6)]
    results = predict(weights, write_video(tmp_path / "lossless.mkv", pictures, "ffv1", rate=10))
    assert [(result["frame"], result["time"]) for result in results] == [(number, number / 10) for number in range(6)]
    for result, expected in zip(results, predict(weights, pictures), strict=True):
        assert len(expected["boxes"]) > 0
        torch.testing.assert_close(result["boxes"], expected["boxes"])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((f"a.{suffix}", {}) for suffix in ("mp4", "mkv", "avi", "mov", "ts", "flv")),
        *((f"a.{suffix}", {"sound": 20}) for suffix in ("mp4", "mkv", "ts")),
        *((f"a.{suffix}", {"stamps": [*range(30), *range(100, 220, 4)]}) for suffix in ("mp4", "mkv", "avi")),
        *((f"a.{suffix}", {"stamps": range(500, 560)}) for suffix in ("mp4", "mkv", "ts")),
        ("a.mp4", {"options": {"movflags": "frag_keyframe+empty_moov"}}),
        ("a.webm", {"codec": "libvpx"}),
        ("a.wmv", {"codec": "wmv2"}),
        ("a.mpg", {"codec": "mpeg2video", "rate": 25}),
    ],
    ids=str,
)
def test_a_sound_file_is_read_whole(pictures, tmp_path, name, options):
    frames, error = read(write_video(tmp_path / name, pictures, **options))
    assert error is None
    assert [frame.number for frame, _ in frames] == list(range(60))
    assert frames[0][0].time == 0
    assert looks_like(frames[-1][1], pictures[-1])


def test_tags_need_not_be_utf_8(pictures, tmp_path):
    path = write_video(tmp_path / "a.mp4", pictures)
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", "café".encode("latin-1")))
    frames, error = read(path)
    assert (len(frames), error) == (60, None)
    assert not is_our_video(path)


def test_a_file_trimmed_without_encoding(pictures, tmp_path):
    """As `ffmpeg -ss 2 -c copy` leaves it: the frames since the last key frame are there, but are not to be shown."""
    frames, error = read(write_video(tmp_path / "a.mp4", pictures, stamps=range(-25, 35)))
    assert (len(frames), error) == (35, None)
    assert looks_like(frames[0][1], pictures[25])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
@pytest.mark.parametrize("kept", [20, 57])
def test_a_cut_off_file_gives_its_frames_and_then_an_error(pictures, tmp_path, name, kept):
    path = write_video(tmp_path / name, pictures, "mpeg4", options={"movflags": "faststart"})
    path.write_bytes(path.read_bytes()[: packet_places(path)[kept][0]])
    frames, error = read(path)
    assert len(frames) == kept
    assert "cut off" in error


def test_a_bad_packet_costs_only_its_own_frame(pictures, tmp_path):
    path = write_video(tmp_path / "a.mov", pictures, "mjpeg")
    start, size = packet_places(path)[7]
    content = path.read_bytes()
    path.write_bytes(content[:start] + bytes(size) + content[start + size :])
    frames, error = read(path)
    assert [frame.number for frame, _ in frames] == [*range(7), *range(8, 60)]
    assert "1 damaged" in error


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts"])
def test_a_hole_in_the_middle_is_reported(pictures, tmp_path, name):
    path = write_video(tmp_path / name, pictures, options={"cluster_time_limit": "500"})
    start, stop = (packet_places(path)[index][0] - 20 for index in (23, 27))
    content = path.read_bytes()
    path.write_bytes(content[:start] + bytes(stop - start) + content[stop:])
    frames, error = read(path)
    assert 45 <= len(frames) < 60
    assert looks_like(frames[-1][1], pictures[-1])
    assert "damaged" in error


@pytest.mark.parametrize("angle", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_frames_are_turned_as_players_turn_them(pictures, tmp_path, angle, mirrored):
    cos, sin = (round(function(math.radians(angle))) << 16 for function in (math.cos, math.sin))
    flip = -1 if mirrored else 1
    content = bytearray(write_video(path := tmp_path / "a.mp4", pictures[:1]).read_bytes())
    struct.pack_into(">5i", content, content.rindex(b"tkhd") + 44, flip * cos, -sin, 0, flip * sin, cos)  # its matrix
    path.write_bytes(content)
    ((_, pixels),), _ = read(path)
    upright = pictures[0].rotate(angle, expand=True)
    assert looks_like(pixels, upright.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else upright)


def test_drawn_videos_are_for_browsers_and_keep_their_timing(ssd, weights, pictures, photo, tmp_path):
    odd_name, odd_rate = os.fsdecode(b"caf\xe9"), Fraction(89917, 1000)
    write_video(tmp_path / "a.MP4", pictures[:9], rate=odd_rate)
    write_video(tmp_path / f"{odd_name}.mkv", [photo(9, (65, 97))] * 3, "ffv1", rate=10, stamps=[0, 1, 20])
    for _ in range(2):  # The second run replaces the drawings of the first.
        status, out, err = ssd("predict", weights, tmp_path, "--out", tmp_path, "--json", "--score-threshold", 1)
        assert (status, err) == (0, [])
        assert [json.loads(line)["frame"] for line in out] == [*range(9), 0, 1, 2]
    assert len(list(tmp_path.iterdir())) == 4

    with av.open(str(path := tmp_path / "a.detections.mp4")) as container:
        video = container.streams.video[0]
        assert (video.codec_context.name, video.codec_context.pix_fmt) == ("h264", "yuv420p")
        assert float(video.average_rate) == pytest.approx(odd_rate, rel=1e-3)
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    assert [looks_like(pixels, picture) for (_, pixels), picture in zip(read(path)[0], pictures, strict=False)] == [
        1
    ] * 9
    assert [frame.time for frame, _ in read(tmp_path / f"{odd_name}.detections.mp4")[0]] == [0, 0.1, 2]


def test_a_users_video_is_not_replaced_and_stopping_early_keeps_the_frames_so_far(weights, pictures, tmp_path):
    source, mine = (write_video(tmp_path / name, pictures) for name in ("a.mp4", "a.detections.mp4"))
    before = mine.read_bytes()
    stream = predict_stream(weights, source, out=tmp_path)
    drawn = [next(stream)["drawn"] for _ in range(3)]
    stream.close()
    assert drawn == [str(tmp_path / "a-2.detections.mp4")] * 3
    assert len(read(drawn[0])[0]) == 3
    assert mine.read_bytes() == before


def test_bad_videos_do_not_stop_the_other_sources(ssd, weights, pictures, tmp_path):
    (tmp_path / "a.mp4").write_text("not a video")
    for name in ("b.mp4", "c.mp4"):
        write_video(tmp_path / name, pictures[:3])
    (tmp_path / "out/b.detections.mp4").mkdir(parents=True)
    status, out, err = ssd("predict", weights, tmp_path, "--out", tmp_path / "out")
    assert (status, len(out), len(err)) == (1, 6, 2)
    assert "a.mp4: cannot read the video" in err[0]
    assert "cannot write" in err[1]
    assert sorted(os.listdir(tmp_path / "out")) == ["b.detections.mp4", "c.detections.mp4"]


def test_without_pyav(ssd, weights, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    (tmp_path / "a.mp4").touch()
    status, _, err = ssd("predict", weights, tmp_path)
    assert (status, len(err)) == (1, 1)
    assert "[video]" in err[0]


@pytest.mark.parametrize("room", [300, 20_000])
def test_a_full_disk_leaves_an_error_and_no_part_of_a_video(weights, pictures, tmp_path, room):
    resource = pytest.importorskip("resource")
    source, limits = write_video(tmp_path / "a.mp4", pictures), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        results = list(predict_stream(weights, source, out=tmp_path / "out"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(results) == 60
    assert [result["error"].endswith("(File too large)") for result in results if "error" in result] == [True]
    assert os.listdir(tmp_path / "out") == []
