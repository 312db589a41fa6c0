"""Trace JSON: old files keep their meaning, and no file can crash the reader or an inverse."""

import base64
import contextlib
import json
import math
import tracemalloc
import typing
from pathlib import Path

import monai.transforms as mt
import numpy as np
import pytest
import torch
from hypothesis import event, given, settings
from hypothesis import strategies as st

import monai_inv as mi
from monai_inv.trace import operations, storage
from tests.images import AFFINES, ramp, values

FOLDER = Path(__file__).parents[1] / "data" / "traces"
EXAMPLES = {path.name[3:].partition(".")[0]: path.read_text() for path in sorted(FOLDER.glob("v1_*.trace.json"))}
STEP = ("entries", 0, "steps", 0)
GONE = object()


def changed(document, path, value):
    *parents, last = path
    container = document
    for key in parents:
        container = container[key]
    if value is GONE:
        del container[last]
    else:
        container[last] = value
    return document


def edited(name, path, value):
    return json.dumps(changed(json.loads(EXAMPLES[name]), path, value))


@pytest.mark.parametrize("name", sorted(set(EXAMPLES) - {"foreign"}))
def test_version_1_examples_invert_to_their_stored_values(name):
    stored = json.loads((FOLDER / f"v1_{name}.values.json").read_text())
    result = mi.invert(np.array(stored["prediction"]), like=mi.Trace.from_json(EXAMPLES[name]), fill=-1, intensity=True)
    # A spline's inverse is found to 0.01 voxel, and the prediction's slopes add up to 7.
    np.testing.assert_allclose(values(result), stored["inverted"], atol=0.07 if name == "spline_warp" else 1e-4)
    np.testing.assert_array_equal(values(result.affine), json.loads(EXAMPLES[name])["source"]["affine"])


def test_a_foreign_entry_loads_and_refuses_to_invert():
    trace = mi.Trace.from_json(EXAMPLES["foreign"])
    with pytest.raises(mi.TraceError, match=r"cannot undo GridDistortion.*Use monai_inv.GridDistortion"):
        mi.invert(torch.zeros(1, *trace.grid.shape), like=trace)


def test_the_examples_hold_every_kind_and_are_written_back_unchanged():
    traces = {name: mi.Trace.from_json(text) for name, text in EXAMPLES.items()}
    assert {type(step) for trace in traces.values() for step in trace} == set(typing.get_args(operations.Operation))
    for name, trace in traces.items():
        assert json.loads(trace.to_json()) == json.loads(EXAMPLES[name])


@pytest.mark.parametrize("matrix", AFFINES.values(), ids=AFFINES)
@pytest.mark.parametrize("library", [mi, mt], ids=["ours", "MONAI"])
def test_a_trace_survives_json(library, matrix):
    steps = [library.Orientation("RAS"), library.Spacing(1.5), library.Rotate((0.1, 0, 0.2)), library.DivisiblePad(4)]
    image = library.Compose(steps)(ramp(matrix=matrix))
    trace = mi.Trace.from_json(mi.Trace.of(image).to_json())
    assert trace == mi.Trace.of(image)
    assert torch.equal(mi.invert(image, like=trace, mode="linear"), mi.invert(image, mode="linear"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_trace_that_another_tool_saved_again_is_the_same(encoding):
    document = json.loads(EXAMPLES["spatial"], parse_float=lambda text: json.loads(text.removesuffix(".0")))
    text = json.dumps({"comment": "für Zoë", **document, "version": 1.0}, indent=2, sort_keys=True, ensure_ascii=False)
    for content in (text.replace("\n", "\r\n").encode(encoding), "\ufeff" + text):
        assert mi.Trace.from_json(content) == mi.Trace.from_json(EXAMPLES["spatial"])


REFUSALS = {
    "not valid JSON": EXAMPLES["note"][:-40],
    "not a trace": "[1, 2]",
    "For a file, pass path.read_bytes": FOLDER,
    "version 2; this release reads 1. Upgrade": edited("note", ["version"], 2),
    "version '1'.*damaged": edited("note", ["version"], "1"),
    "'fill' is given twice": EXAMPLES["note"].replace('"fill"', '"fill": 1, "fill"'),
    "lacks the key 'grid'": edited("note", ["grid"], GONE),
    r"steps\[0\].keeps_view must have the form of true": edited("note", [*STEP, "keeps_view"], "false"),
    "unknown key 'wrap'": EXAMPLES["axes_warp"].replace('"warp"', '"wrap"'),
    "must have 1 to 8 steps": edited("note", ["entries", 0, "steps"], []),
    "kind must be spatial": edited("note", ["entries", 0, "kind"], "magic"),
    "entries lead to": edited("spatial", ["entries", 2], GONE),
    "`grid` is .* lead to": edited("spatial", ["grid", "affine", 0, 3], 50.0),
    "Orientation starts from": edited("spatial", ["source", "affine", 0, 3], 50.0),
    "singular": edited("note", [*STEP, "output_to_input", 0], [0, 0, 0, 0]),
    "too large to be meant": edited("foreign", ["source", "shape"], [1000, 1000, 1000]),
    "past 1048576 voxels an axis": edited("foreign", ["source", "shape"], [2**21, 1, 1]),
    "may have 1000 entries": edited("note", ["entries"], [{}] * 1001),
    "lists and objects": "[" * 200_000,
    "counts must be its grid's shape": edited("axes_warp", [*STEP, "warp", "counts"], [5, 6, 4]),
    "control points": edited("spline_warp", [*STEP, "warp", "counts"], [1, 1, 1]),
    "finite numbers": edited("spline_warp", [*STEP, "warp", "values"], "AAAAAAAA"),
    "`meta` must be text": edited("note", ["meta", "space"], 3),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(mi.TraceError, match=message):
        mi.Trace.from_json(REFUSALS[message])


def test_an_oversized_trace_is_refused_unparsed():
    with pytest.raises(mi.TraceError, match="may have 67108864 characters"):
        mi.Trace.from_json(bytes(storage.MAX_CHARACTERS + 1))


def paths_in(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield (*path, key), child
        yield from paths_in(child, (*path, key))


NUMBERS = st.sampled_from([0, 1, -1, 2, 7, 0.5, 1e-9, 1e-29, 1e5, 9e11, 2**20, 2**31, 10**400, 1e308]) | st.floats()
WORDS = st.sampled_from(
    [*mi.geometry.step.MODES, *mi.geometry.step.PADDINGS, "spatial", "layout", "note", "axes", "spline", "nan", "-inf"]
)
ANY_JSON = st.recursive(
    st.none() | st.booleans() | NUMBERS | WORDS | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=6,
)


@st.composite
def damaged_traces(draw):
    document = json.loads(EXAMPLES[draw(st.sampled_from(sorted(EXAMPLES)))])
    for _ in range(draw(st.integers(1, 2))):
        places = list(paths_in(document))
        path, old = draw(st.sampled_from(places))
        alike = WORDS if isinstance(old, str) else NUMBERS
        elsewhere = st.sampled_from(places).map(lambda place: json.loads(json.dumps(place[1])))
        changed(document, path, draw(st.one_of(alike, alike, ANY_JSON, elsewhere, st.just(GONE))))
    return json.dumps(document)


@st.composite
def invented_traces(draw):
    """Wild steps whose grids agree, which damage alone seldom makes."""
    ndim = draw(st.integers(1, 3))
    shapes = st.tuples(*[st.integers(1, 6)] * ndim)
    source = grid = mi.Grid(draw(shapes))
    entries = []
    for _ in range(draw(st.integers(1, 3))):
        matrix, shape = np.eye(ndim + 1), draw(shapes)
        for row, column in draw(st.lists(st.tuples(st.integers(0, ndim - 1), st.integers(0, ndim)), max_size=3)):
            matrix[row, column] = draw(
                st.sampled_from([0, -1, 2, 0.3, 1e-12, 1e-6, -1e6, 2**31, 9e11]) | st.floats(-9, 9)
            )
        warp = None
        if kind := draw(st.sampled_from(["", "", "axes", "spline"])):
            spacing = (draw(st.sampled_from([1.0, 2.5, 1e11])),) * ndim
            counts = tuple(n if kind == "axes" else mi.geometry.warps.control_count(n, spacing[0]) for n in shape)
            size, dtype = (sum(counts), "<f4") if kind == "axes" else (ndim * math.prod(counts), "<f2")
            noise = np.random.default_rng(draw(st.integers(0, 9))).uniform(-1, 1, size)
            numbers = (noise * draw(st.sampled_from([0, 1, 9, 6e4]))).astype(dtype)
            warp = mi.geometry.warps.Warp(kind, counts, spacing, base64.b64encode(numbers.tobytes()).decode())
        mode, padding = draw(st.sampled_from(mi.geometry.step.MODES)), draw(st.sampled_from(mi.geometry.step.PADDINGS))
        rows = tuple(map(tuple, matrix.tolist()))
        step = mi.Step(grid.shape, shape, rows, mode, padding, keeps_view=draw(st.booleans()), warp=warp)
        entries.append(operations.Spatial("Invented", "", grid, (step,)))
        grid = grid.after(step)
    return storage.dump(entries, source, grid, {})


def assert_inverts_or_refuses(text):
    try:
        trace = mi.Trace.from_json(text)
    except mi.TraceError:
        event("refused")
        return
    assert mi.Trace.from_json(trace.to_json()) == trace
    assert "source" in str(trace)
    is_small = math.prod(trace.grid.shape) < 10**6
    scores = torch.rand(2, *trace.grid.shape) if is_small else torch.ones(()).expand(2, *trace.grid.shape)
    for options in ({"mode": "linear", "intensity": True}, {"mode": "nearest"}):
        with contextlib.suppress(mi.MonaiInvError):
            assert mi.invert(scores, like=trace, **options).shape[1:] == trace.source.shape
            event("inverted")
    with contextlib.suppress(mi.MonaiInvError):
        assert mi.invert_points(np.zeros((1, trace.grid.ndim)), like=trace).shape == (1, trace.source.ndim)


@given(ANY_JSON.map(json.dumps) | st.binary(max_size=20) | st.text(max_size=20))
def test_anything_else_is_refused(text):
    with pytest.raises(mi.TraceError):
        mi.Trace.from_json(text)


@settings(max_examples=4 * settings().max_examples)
@given(damaged_traces())
def test_a_damaged_trace_inverts_or_is_refused(text):
    assert_inverts_or_refuses(text)


@given(invented_traces())
def test_an_invented_trace_inverts_or_is_refused(text):
    assert_inverts_or_refuses(text)


@pytest.mark.parametrize("shape", [(2**20,) * 3, (1500,) * 3, (2**20, 2**10, 1)])
def test_a_small_trace_cannot_ask_for_much_memory(shape):
    source = mi.Grid(shape)
    crop = operations.Spatial("Crop", "", source, (mi.Step.window(shape, (0, 0, 0), (2, 2, 1)),))
    tracemalloc.start()
    with pytest.raises(mi.TraceError, match=r"too large to be meant|in all"):
        mi.Trace.from_json(storage.dump([crop], source, crop.output(), {}))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20


def test_a_trace_that_could_not_be_read_is_not_written():
    trace = mi.Trace.of(mi.Compose([mi.Flip(0)] * 1001)(torch.zeros(1, 2, 2)))
    with pytest.raises(mi.TraceError, match=r"cannot be stored as JSON.*1000 entries"):
        trace.to_json()
    assert len({trace, trace}) == 1
