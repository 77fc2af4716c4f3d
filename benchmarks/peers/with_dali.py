"""NVIDIA DALI's box encoder on the CPU, without its optional offsets. Its time includes being handed the arrays."""

import numpy as np
import torch
from nvidia.dali import Pipeline, fn
from torch import Tensor

from benchmarks.peers import Contender, as_lists


def match(priors: Tensor, boxes: Tensor) -> Contender:
    images = [image.numpy() for image in as_lists(boxes)[0]]
    numbers = [np.arange(1, len(image) + 1, dtype=np.int32) for image in images]  # as labels, so they name the match
    pipeline = Pipeline(
        len(images), torch.get_num_threads(), None, exec_async=False, exec_pipelined=False, prefetch_queue_depth=1
    )
    with pipeline:
        inputs = fn.external_source(lambda: (images, numbers), num_outputs=2, no_copy=True)
        pipeline.set_outputs(fn.box_encoder(*inputs, anchors=priors.flatten().tolist(), criteria=0.5)[1])
    pipeline.build()
    return Contender(pipeline.run, lambda outputs: torch.from_numpy(np.array(outputs[0].as_array())).long() - 1)
