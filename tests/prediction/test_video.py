import json
import sys

import cv2
import numpy as np
import pytest
import torch

from ssd_detector import predict
from ssd_detector.inference.video import VideoReader


def write_video(path, pictures, codec="FFV1"):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 12, pictures[0].size)
    for picture in pictures:
        writer.write(np.array(picture)[..., ::-1].copy())
    writer.release()
    return path


def test_frames_equal_their_pictures(weights, photo, tmp_path):
    pictures = [photo(seed) for seed in range(6)]
    results = predict(weights, write_video(tmp_path / "lossless.mkv", pictures))
    assert [result["frame"] for result in results] == list(range(6))
    for result, expected in zip(results, predict(weights, pictures), strict=True):
        assert len(expected["boxes"]) > 0
        torch.testing.assert_close(result["boxes"], expected["boxes"])


def test_drawn_videos(ssd, weights, photo, tmp_path):
    clips = {"a": [photo(seed) for seed in range(9)], "été": [photo(9, (64, 96))] * 2}
    for name, pictures in clips.items():
        write_video(tmp_path / f"{name}.MP4", pictures, "mp4v")
    status, out, err = ssd("predict", weights, tmp_path, "--out", tmp_path / "out", "--json", "--max-detections", 1)
    assert (status, err) == (0, [])
    assert [json.loads(line)["frame"] for line in out] == [*range(9), 0, 1]
    for name, pictures in clips.items():
        drawn = VideoReader(str(tmp_path / "out" / f"{name}.detections.mp4"))
        assert drawn.frame_rate == 12
        for frame, picture in zip(drawn, pictures, strict=True):
            assert np.median(np.abs(frame.permute(1, 2, 0).numpy() - np.array(picture, dtype=float))) < 10


@pytest.mark.parametrize(("name", "codec", "message"), [("a.mp4", "mp4v", "cannot read"), ("a.avi", "MJPG", "of 20")])
def test_truncated_video(ssd, weights, photo, tmp_path, name, codec, message):
    path = write_video(tmp_path / name, [photo(seed) for seed in range(20)], codec)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    photo().save(tmp_path / "z.jpg")
    status, out, err = ssd("predict", weights, tmp_path)
    assert status == 1
    assert out[-1].startswith(str(tmp_path / "z.jpg"))
    assert err[-1].startswith(f"ssd: {path}: ")
    assert message in err[-1]


def test_without_opencv(ssd, weights, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    (tmp_path / "a.mp4").touch()
    status, _, err = ssd("predict", weights, tmp_path)
    assert status == 1
    assert len(err) == 1
    assert "[video]" in err[0]
