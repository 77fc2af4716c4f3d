"""The runner finds the faults of the kernels in specimens.cu, and computes and counts the right ones rightly."""

import ctypes
from pathlib import Path

import _ssd_ext
import numpy as np
import pytest
import torch

from benchmarks.counting import count

LIBRARY = Path(_ssd_ext.__file__).with_name("ptx_specimens.so")
pytestmark = pytest.mark.skipif("ptx" not in _ssd_ext.instruction_sets, reason="needs a build with the PTX runner")


def run(name, data=(0,) * 64, blocks=1, threads=64, device=0, own_stream=True):
    data, function = np.array(data, np.int32), ctypes.CDLL(LIBRARY).run_specimen
    function.restype = ctypes.c_char_p
    if error := function(name.encode(), data.ctypes, data.size, blocks, threads, device, own_stream):
        raise RuntimeError(error.decode())
    return data


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("overrun", r"thread 63 touches 4 bytes of global .* at byte 256 of an array of 256, at specimens.cu:\d+"),
        ("overrun_scratch", "global memory .* out of bounds"),
        ("overrun_shared", "shared memory .* out of bounds"),
        ("misalign", "16 bytes .* misaligned"),
        ("unknown", "unknown instruction pmevent"),
        ("unknown_modifier", "unknown instruction add.sat.s32"),
        ("narrow", "cannot have 1 blocks of 64 threads"),
        ("return_early", "divergence: .* thread 40 has returned"),
        ("two_barriers", "divergence: thread 0 waits .* thread 32 waits"),
        ("miss_a_vote", "divergence"),
        ("wrong_mask", "not in its own mask"),
    ],
)
def test_a_fault_is_an_error(name, message):
    with pytest.raises(RuntimeError, match=message):
        run(name)


def test_work_must_be_on_the_calls_stream_and_device():
    with pytest.raises(RuntimeError, match="another stream"):
        run("loop", own_stream=False)
    with pytest.raises(RuntimeError, match="not the current one"):
        run("loop", device=1)


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("read_shared", 1),
        ("read_scratch", 1),
        ("skip_sync<1>", 1),
        ("skip_sync<32>", 1),
        ("queue_blocks", 8),
        ("race_blocks", 40),
    ],
)
def test_junk_and_races_change_the_result(name, blocks):
    assert len({tuple(run(name, blocks=blocks)) for _ in range(100)}) > 1


def test_cubs_block_primitives():
    for data in np.random.default_rng(0).integers(-1000, 1000, (20, 64)):
        assert run("use_cub", data).tolist() == [data.sum(), *np.sort(data).cumsum()[:-1]]


def test_parts_of_a_warp_meet_apart():
    def lanes(holds):
        return sum(1 << lane for lane in np.flatnonzero(holds).tolist())

    for data in np.random.default_rng(0).integers(0, 4, (20, 32)):
        halves = [np.arange(32) % 2 == lane % 2 for lane in range(32)]
        expected = [lanes(h & (data == data[i])) ^ lanes(h & (data > 1)) ^ data[i ^ 2] for i, h in enumerate(halves)]
        assert run("meet_in_halves", data, threads=32).view(np.uint32).tolist() == expected


def test_arithmetic():
    rng, data = np.random.default_rng(0), np.zeros((500, 16), np.int32)
    special = [0, 1, -1, 0.5, 1e-42, 65519, 65520, 3e9, -3e9, np.inf, -np.inf, np.nan]
    values = np.where(rng.random((500, 2)) < 0.3, rng.choice(special, (500, 2)), rng.normal(0, 20, (500, 2)))
    data[:, :2] = values.astype(np.float32).view(np.int32)
    results = run("calculate", data, threads=500)

    for (a, b), found in zip(data[:, :2].tolist(), results.view(np.uint32).tolist(), strict=True):
        word, both = a % 2**32, b % 2**32 << 32 | a % 2**32
        expected = [word.bit_count(), 32 - word.bit_length(), int(f"{word:032b}"[::-1], 2), a * b >> 32]
        expected += [int(a / b) if b > 0 else 0, a >> b % 32, both >> 7]
        expected += [int.from_bytes([both.to_bytes(8, "little")[i] for i in (7, 2, 5, 0)], "little")]
        expected += [(a * (b << 31) + (b << 40)) >> 70]
        assert found[:9] == [value % 2**32 for value in expected]

    found, (x, y) = torch.from_numpy(results), torch.from_numpy(data[:, :2].view(np.float32)).T
    floor = x.double().floor().nan_to_num(0).clamp(-(2**31), 2**31 - 1).int()
    halves = found[:, 10].short().view(torch.float16), found[:, 11].short().view(torch.bfloat16)
    torch.testing.assert_close(
        (found[:, 9], *halves, *found[:, 12:15].view(torch.float32).T),
        (floor, x.half(), x.bfloat16(), x.fmin(y), x / y, x.view(torch.int32).float()),
        rtol=0,
        atol=0,
        equal_nan=True,
    )
    torch.testing.assert_close(found[:, 15].view(torch.float32), x.exp(), rtol=3e-7, atol=1e-44, equal_nan=True)


def test_counts():
    def launch(rounds, blocks=1):
        counts = count(lambda: run("loop", rounds, blocks, len(rounds)), str(LIBRARY))
        assert counts.waits == 1
        return counts.launches[0]

    one_lane, even_lanes, all_lanes = launch([100] + [0] * 31), launch([100, 0] * 16), launch([100] * 32)
    assert one_lane.instructions == even_lanes.instructions
    assert all_lanes.instructions >= even_lanes.instructions + 3 * 100  # both branches cost
    assert launch(list(range(69, 101))).instructions <= all_lanes.instructions  # lanes that leave early wait
    assert sum(all_lanes.lines.values()) == all_lanes.instructions == all_lanes.chain
    assert (all_lanes.barriers, all_lanes.sectors) in [(1, 4), (1, 5)]  # the array need not start a sector

    grid = launch([100] * 64, blocks=3)
    assert (grid.instructions, grid.block_instructions, grid.chain) == tuple(n * all_lanes.chain for n in (6, 2, 1))
