"""Hypothesis strategies for chains of steps, and for the tensors that they act on."""

import numpy as np
import torch
from hypothesis import strategies as st

from monai_inv import Step
from monai_inv.geometry import matrices

lengths = st.sampled_from([1, 2, 3, 5, 6, 8, 11])
shapes = st.lists(lengths, min_size=2, max_size=3).map(tuple)
seeds = st.integers(0, 2**31)


@st.composite
def steps(draw, shape, modes, paddings, kinds):
    kind, ndim = draw(st.sampled_from(kinds)), len(shape)
    size = tuple(draw(lengths) for _ in shape)
    # Numbers from a seed are never the ties and exact edges on which rounding decides.
    random = np.random.default_rng(draw(seeds))
    if kind == "permute":
        return Step.permute(shape, draw(st.permutations(range(ndim))), draw(st.sets(st.sampled_from(range(ndim)))))
    if kind == "window":
        padding = draw(st.sampled_from(["constant", "constant", "border", "reflection", "mirror", "wrap"]))
        start = [draw(st.integers(-3, n - 1)) for n in shape]
        return Step.window(shape, start, size, padding=padding, fill=draw(st.sampled_from([0.0, 7.0])))
    mode = draw(st.sampled_from(modes))
    if kind == "resize":
        return Step.resize(shape, size, mode != "area" and draw(st.booleans()), mode=mode)
    angles = random.uniform(-1, 1, 3).tolist() if kind == "oblique" else ()
    motion = matrices.motion(ndim, angles, (), random.uniform(-2, 2, 3).tolist(), random.uniform(0.5, 1.6, 3).tolist())
    fields = {"mode": "linear" if mode == "area" else mode, "padding": draw(st.sampled_from(paddings))}
    return Step.affine(shape, size, matrices.about_centres(motion, shape, size), **fields)


@st.composite
def chains(
    draw, modes=("linear",), paddings=("zeros", "border", "reflection", "mirror", "wrap"), kinds=None, longest=4
):
    shape, chain = draw(shapes), []
    for _ in range(draw(st.integers(1, longest))):
        chain.append(draw(steps(shape, modes, paddings, kinds or ("permute", "window", "resize", "scale", "oblique"))))
        shape = chain[-1].output_shape
    return tuple(chain)


@st.composite
def in_any_layout(draw, array):
    """A tensor of these values with its axes in any order in memory, with or without gaps."""
    order, gap = draw(st.permutations(range(array.ndim))), draw(st.sampled_from([1, 1, 2]))
    spread = torch.from_numpy(np.ascontiguousarray(array.transpose(order).repeat(gap, axis=-1)))
    return spread[..., ::gap].permute(np.argsort(order).tolist())
