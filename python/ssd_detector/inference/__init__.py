"""Run a trained model: on pictures, folders and video, or on a data set to score it."""
