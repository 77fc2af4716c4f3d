"""Types, strides, threads and batches: what all ops promise alike."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_leaves

import ssd_ext
from ssd_ext import reference
from tests.ops.calls import (
    DIFFERENTIABLE_ARGUMENTS,
    OPS,
    SAMPLES,
    assert_agree,
    each_float,
    each_tensor,
    outcome,
    sample,
    sample_options,
)
from tests.ops.cases import FLOAT_TYPES, NAN, ON_RUNNER, assert_same

every_op = pytest.mark.parametrize("name", OPS)


def run(name, args, module=ssd_ext, **options):
    return outcome(getattr(module, name), name, args, **options)


def shape_of(arg):
    return getattr(arg, "shape", None)


def inside_junk(tensor, margin=0, step=1, axes=slice(None)):
    """The same values as a view into a larger tensor, whose other elements would show if they were read."""
    shape, index = list(tensor.shape), [slice(None)] * tensor.ndim
    for axis in range(tensor.ndim)[axes]:
        index[axis] = slice(margin, margin + shape[axis] * step, step)
        shape[axis] = shape[axis] * step + 2 * margin
    return tensor.new_full(shape, NAN if tensor.is_floating_point() else 10**6)[tuple(index)].copy_(tensor)


LAYOUTS = {
    "channels_first": lambda t: t.mT.contiguous().mT if t.ndim > 1 else t,
    "batch_last": lambda t: t.movedim(0, -1).contiguous().movedim(-1, 0),
    "every_other": lambda t: inside_junk(t, step=2),
    "wider_rows": lambda t: inside_junk(t, margin=1, axes=slice(-1, None)),
    "longer_images": lambda t: inside_junk(t, margin=3, axes=slice(1, 2)),
    "unaligned": lambda t: inside_junk(t.flatten(), margin=1).view(t.shape),
}


def test_every_op_has_a_sample_and_a_twin():
    ops = {name for name, found in vars(ssd_ext).items() if getattr(found, "__module__", "").startswith("ssd_ext.ops")}
    assert ops == set(OPS) == set(reference.__all__) <= set(ssd_ext.__all__)


@every_op
def test_options_reach_the_kernel(device, name):
    parameters = inspect.signature(getattr(ssd_ext, name)).parameters.values()
    assert {p.name for p in parameters if p.default is not p.empty} == set().union(*sample_options(name))
    by_default = run(name, sample(name))
    for options, on_device in zip(sample_options(name), sample_options(name, device), strict=True):
        expected = run(name, sample(name), reference, **options)
        assert_agree(name, run(name, sample(name, device), **on_device), expected)
        with pytest.raises(AssertionError):
            assert_agree(name, by_default, expected)


@every_op
def test_negated_views(device, name):
    """The imaginary part of a conjugate holds the negatives of its values, and a flag."""
    args = sample(name, device)
    views = each_float(lambda tensor: torch.complex(tensor, -tensor).conj().imag, args)
    assert views[0].is_neg()
    assert_same(run(name, views), run(name, args))


@every_op
def test_twin_has_the_same_signature(name):
    ours, twins = (inspect.signature(getattr(module, name)).parameters.values() for module in (ssd_ext, reference))
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in twins]


@every_op
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("layout", ["contiguous", *LAYOUTS])
def test_any_type_at_any_strides(device, name, dtype, layout):
    args = each_float(lambda tensor: tensor.to(dtype), sample(name))
    if name == "encode":  # half precision flattens some boxes, whose offsets are infinite
        args[0][..., 2:] += 0.05
    strided = each_tensor(lambda tensor: LAYOUTS.get(layout, torch.clone)(tensor.to(device)), args)
    assert_agree(name, run(name, strided), run(name, args, reference))
    assert_same(strided, args)  # inputs are left alone


@pytest.mark.parametrize("name", [name for name in OPS if (3, 333, 21) in map(shape_of, sample(name))])
@pytest.mark.parametrize("columns", [2, 4, 81])
@pytest.mark.parametrize("layout", ["channels_first", "wider_rows"])
def test_strided_heads_of_other_widths(device, name, columns, layout):
    strided = each_tensor(LAYOUTS[layout], sample(name, device, columns=columns))
    assert_agree(name, run(name, strided), run(name, sample(name, columns=columns), reference))


@every_op
def test_expanded_inputs(device, name):
    """A stride of 0 over the images or, where there is no batch, over the rows."""
    args = sample(name, device)
    batch = min(len(tensor) for tensor in args if isinstance(tensor, torch.Tensor))
    args = each_tensor(lambda tensor: tensor[:1].expand_as(tensor) if len(tensor) == batch else tensor, args)
    assert_agree(name, run(name, args), run(name, each_tensor(torch.Tensor.cpu, args), reference))


@every_op
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16], ids=str)
def test_any_one_input_may_have_another_type(device, name, dtype):
    args = sample(name)
    for place, tensor in enumerate(args):
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            mixed = (*args[:place], tensor.to(dtype), *args[place + 1 :])
            on_device = each_tensor(lambda tensor: tensor.to(device), mixed)
            assert_agree(name, run(name, on_device), run(name, mixed, reference))


@every_op
def test_autocast_and_default_type_change_nothing(device, name):
    args = each_float(torch.Tensor.half, sample(name, device))
    expected = run(name, args)
    with torch.autocast(device.type, torch.bfloat16 if device.type == "cpu" else torch.float16):
        assert_same(run(name, args), expected)
    torch.set_default_dtype(torch.float64)
    try:
        assert_same(run(name, args), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", [name for name in OPS if name not in (*DIFFERENTIABLE_ARGUMENTS, "box_iou")])
def test_selections_carry_no_gradient(device, name):
    result = run(name, each_float(torch.Tensor.requires_grad_, sample(name, device)))
    assert not any(tensor.requires_grad for tensor in tree_leaves(result))


@pytest.mark.parametrize("name", [name for name in OPS if SAMPLES[name].per_image])
def test_a_batch_equals_its_images_one_by_one(device, name):
    args = sample(name, device)
    together = run(name, args)
    for image in range(3):
        alone = each_tensor(lambda tensor, i=image: tensor[i : i + 1] if len(tensor) == 3 else tensor, (args, together))
        assert_same(run(name, alone[0]), alone[1])


@pytest.mark.skipif(ON_RUNNER, reason="the CUDA kernels take no thread count")
@every_op
@pytest.mark.parametrize("batch", [1, 5])
def test_bits_do_not_depend_on_the_thread_count(set_threads, name, batch):
    args = each_tensor(lambda tensor: tensor[:batch] if len(tensor) == 5 else tensor, sample(name, large=True))
    set_threads(1)
    expected = run(name, args)
    for threads in (2, 3, 8):
        set_threads(threads)
        assert_same(run(name, args), expected)


@pytest.mark.skipif(ON_RUNNER, reason="the PTX runner runs one kernel at a time")
def test_calls_from_several_python_threads(device):
    calls = [(name, sample(name, device, large=large)) for name in OPS for large in (False, True)]
    expected = [run(*call) for call in calls]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda call: run(*call), calls * 3)), expected * 3)
