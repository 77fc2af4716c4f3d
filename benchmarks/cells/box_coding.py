from functools import partial

from torch.testing import assert_close

from benchmarks import workloads as w
from benchmarks.cells import Cell, Op
from benchmarks.peers import BOTH, Peer
from ssd_ext import reference

ENCODE, DECODE = (
    Op(
        name,
        {"torchvision": Peer(f"with_torchvision.{name}", BOTH), "compiled": Peer(f"with_compile.{name}", BOTH)},
        agree=partial(assert_close, rtol=1e-5, atol=1e-4),
    )
    for name in ("encode", "decode")
)


def decode_args(batch: int, count: int = 8732) -> tuple:
    return w.untrained_head(batch, w.ssd300_priors()[:count], 1)[1:]


def encode_args(batch: int, count: int = 8732) -> tuple:
    offsets, priors = decode_args(batch, count)
    return reference.decode(offsets, priors), priors


CELLS = [
    Cell(ENCODE, "b32", "batch 32", partial(encode_args, 32)),
    Cell(ENCODE, "one_box", "one box", partial(encode_args, 1, 1), hard=True),
    Cell(DECODE, "b32", "batch 32", partial(decode_args, 32)),
    Cell(DECODE, "b1", "batch 1", partial(decode_args, 1)),
    Cell(DECODE, "one_box", "one box", partial(decode_args, 1, 1), hard=True),
]
