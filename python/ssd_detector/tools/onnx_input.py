"""The start of an exported graph, in ONNX's text format: from a batch of bytes to the network's input.

ONNX's ``Resize`` is not used, because OpenVINO ignores its antialiasing without a word. The same filter is spelled
out in operators that runtimes cannot disagree on.
"""

from ssd_detector.model.spec import ModelSpec

_GRAPH = """
input (uint8[batch, {rows}, {columns}, 3] images) => (float[batch, 3, {height}, {width}] pixels, float[4] extent)
<int64[4] sides = {{2, 1, 2, 1}}>
{{
    images_shape = Shape(images)
    whole_extent = Gather(images_shape, sides)
    extent = Cast<to = 1>(whole_extent)
    {to_pixels}
}}
"""

_AS_THEY_ARE = """
    floats = Cast<to = 1>(images)
    pixels = Transpose<perm = [0, 3, 1, 2]>(floats)
"""

# Columns come first, as in torch, where the order decides how bytes are rounded.
_STRETCHED = """
    zero = Constant<value_int = 0>()
    one = Constant<value_int = 1>()
    last_axis = Constant<value_ints = [-1]>()
    flat = Constant<value_ints = [0, 0, -1]>()
    by_column = Transpose<perm = [0, 2, 1, 3]>(images)
    columns_input = Reshape(by_column, flat)  # [B, W, H * 3]
    {columns}
    columns_shape = Constant<value_ints = [0, 0, -1, 3]>()
    narrowed = Reshape(columns_output, columns_shape)  # [B, w, H, 3]
    by_row = Transpose<perm = [0, 2, 3, 1]>(narrowed)
    rows_input = Reshape(by_row, flat)  # [B, H, 3 * w]
    {rows}
    rows_shape = Constant<value_ints = [0, 0, 3, {width}]>()
    shortened = Reshape(rows_output, rows_shape)  # [B, h, 3, w]
    pixels = Transpose<perm = [0, 2, 1, 3]>(shortened)
"""

# From [B, old, M] to [B, new, 1, M], with a triangular filter. Places are whole numbers, in units of 1 / (2 new) of a
# source pixel, so a runtime that computes in 16 bits still takes the right pixels. Then source pixel j lies at
# (2 j + 1) new, result pixel i at (2 i + 1) old, and a weight falls to 0 at the distance `reach`.
_RESAMPLE = """
    {x}_new = Constant<value_int = {new}>()
    {x}_pitch = Add({x}_new, {x}_new)
    {x}_input_shape = Shape({x}_input)
    {x}_old = Gather({x}_input_shape, one)
    {x}_step = Add({x}_old, {x}_old)
    {x}_reach = Max({x}_pitch, {x}_{widest})

    {x}_numbers = Range(zero, {x}_new, one)
    {x}_column = Unsqueeze({x}_numbers, last_axis)  # [new, 1]
    {x}_starts = Mul({x}_column, {x}_step)
    {x}_centres = Add({x}_starts, {x}_old)
    {x}_relative = Sub({x}_centres, {x}_new)  # from source pixel 0
    {x}_before = Sub({x}_relative, {x}_reach)
    {x}_lowest = Add({x}_before, {x}_pitch)
    {x}_inside = Max({x}_lowest, zero)
    {x}_first = Div({x}_inside, {x}_pitch)
    {x}_span = Div({x}_reach, {x}_new)
    {x}_count = Add({x}_span, one)
    {x}_offsets = Range(zero, {x}_count, one)
    {x}_taps = Add({x}_first, {x}_offsets)  # [new, taps]

    {x}_places = Mul({x}_taps, {x}_pitch)
    {x}_differences = Sub({x}_places, {x}_relative)
    {x}_distances = Abs({x}_differences)
    {x}_nearness = Sub({x}_reach, {x}_distances)
    {x}_positive = Max({x}_nearness, zero)
    {x}_exists = Less({x}_taps, {x}_old)
    {x}_counted = Where({x}_exists, {x}_positive, zero)
    {x}_raw = Cast<to = 1>({x}_counted)
    {x}_sums = ReduceSum({x}_raw, last_axis)
    {x}_shares = Div({x}_raw, {x}_sums)
    {x}_weights_shape = Constant<value_ints = [{new}, 1, -1]>()
    {x}_weights = Reshape({x}_shares, {x}_weights_shape)

    {x}_indices = Where({x}_exists, {x}_taps, zero)
    {x}_gathered = Gather<axis = 1>({x}_input, {x}_indices)  # [B, new, taps, M]
    {x}_floats = Cast<to = 1>({x}_gathered)
    {x}_means = MatMul({x}_weights, {x}_floats)
"""
_ROUNDED = """
    {x}_half = Constant<value_float = 0.5>()
    {x}_raised = Add({x}_means, {x}_half)
    {x}_output = Floor({x}_raised)
"""
_UNROUNDED = "{x}_output = Identity({x}_means)"


def input_graph(spec: ModelSpec, *, resize: bool) -> str:
    """A graph from ``images`` to the network's ``pixels``, and to ``extent``: the images' width and height, twice."""
    height, width = spec.input_size
    if not resize:
        return _GRAPH.format(rows=height, columns=width, height=height, width=width, to_pixels=_AS_THEY_ARE)
    # Antialiasing widens the filter from one source pixel to one result pixel. As in `stretch`, it keeps bytes whole.
    widest, axis = ("step", _RESAMPLE + _ROUNDED) if spec.preprocessing.antialias else ("pitch", _RESAMPLE + _UNROUNDED)
    rows, columns = (axis.format(x=x, new=new, widest=widest) for x, new in (("rows", height), ("columns", width)))
    to_pixels = _STRETCHED.format(rows=rows, columns=columns, width=width)
    return _GRAPH.format(rows="height", columns="width", height=height, width=width, to_pixels=to_pixels)
