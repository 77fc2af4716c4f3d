"""Detect objects in files, folders, video and pictures in memory."""

from ssd_detector.prediction.pipeline import predict, predict_stream

__all__ = ["predict", "predict_stream"]
