"""Torch's sync debug mode cannot see our waits for the device, but the runner counts them."""

import _ssd_ext
import pytest

import ssd_ext
from benchmarks.counting import count
from tests.ops.calls import OPS, SYNC_FREE_OPS, outcome, sample, sample_options

pytestmark = pytest.mark.skipif(_ssd_ext.instruction_set != "ptx", reason="needs SSD_EXT_ISA=ptx")


@pytest.mark.parametrize("name", OPS)
def test_only_an_op_without_a_fixed_shape_waits_and_only_once(name):
    for options in [{}, *sample_options(name)]:
        counts = count(lambda options=options: outcome(getattr(ssd_ext, name), name, sample(name), **options))
        assert counts.launches
        assert counts.waits == (name not in SYNC_FREE_OPS)
