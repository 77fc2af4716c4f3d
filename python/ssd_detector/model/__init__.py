"""The networks, their priors, and the description of both that a weights file keeps."""
