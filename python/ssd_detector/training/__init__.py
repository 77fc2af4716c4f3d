"""Training: settings, batches, the loop and its run folder."""
