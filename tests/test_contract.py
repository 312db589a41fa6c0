"""What holds for every transform in the catalogue."""

import copy
import inspect
import io
import pickle

import monai.data
import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from scipy.ndimage import binary_erosion

import monai_inv as mi
from monai_inv.transforms.base import Recorded
from tests.catalogue import CASES, first
from tests.images import AFFINES, DEVICES, assert_on_grid, mapped, values, voxel_indices, within

each_case = pytest.mark.parametrize("case", CASES, ids=str)
each_case_and_dimension = pytest.mark.parametrize(
    ("case", "ndim"), [(c, n) for c in CASES for n in c.dimensions], ids=str
)


def applied(case, source, **changes):
    return first(case.dictionary(source.ndim - 1, **changes)(case.item(source)))["image"]


def assert_round_trip(case, result, back, source):
    """Bit for bit wherever it was seen, or for an interpolating transform to 0.001 voxel away from the edges."""
    assert_on_grid(back, source)
    points = voxel_indices(source.shape[1:])
    compared = values(mi.coverage(result)).ravel()
    if not (case.exact or case.intensity):
        compared = within(points, source.shape[1:], 3) & within(mi.replay_points(points, result), result.shape[1:], 0)
        compared &= binary_erosion(values(mi.coverage(result))[0], iterations=2).ravel()
    assert compared.sum() > 50
    error = np.abs(values(back) - values(source)).reshape(len(source), -1)[:, compared]
    assert error.max() <= (0 if case.exact else 0.01 if case.bends else 1e-3)


def test_every_transform_is_listed():
    ours = {name for name, value in vars(mi).items() if isinstance(value, type) and issubclass(value, Recorded)}
    bases = {name for name in ours if not hasattr(mt, name) or issubclass(getattr(mi, name), mt.Compose)}
    assert ours - bases == {case.name + form for case in CASES for form in ("", "d")}


@each_case
@pytest.mark.parametrize("form", ["", "d"])
def test_signature_and_bases_are_monais(case, form):
    ours, theirs = getattr(mi, case.name + form), getattr(mt, case.name + form)
    for method in ("__init__", "__call__"):
        mine, wanted = (list(inspect.signature(getattr(cls, method)).parameters.values()) for cls in (ours, theirs))
        if not issubclass(theirs, mt.LazyTrait):
            mine = [parameter for parameter in mine if parameter.name in [each.name for each in wanted]]
        assert [each.name for each in mine] == [each.name for each in wanted]
        assert [each.default for each in mine] == [each.default for each in wanted]
    for base in (
        mt.Transform,
        mt.MapTransform,
        mt.Randomizable,
        mt.RandomizableTransform,
        mt.LazyTransform,
        mt.MultiSampleTrait,
    ):
        assert issubclass(ours, base) or not issubclass(theirs, base)
    assert issubclass(ours, mt.Randomizable) == issubclass(theirs, mt.Randomizable)
    assert getattr(mi, case.name + "D") is getattr(mi, case.name + "Dict") is getattr(mi, case.name + "d")


@each_case_and_dimension
@pytest.mark.parametrize("device", DEVICES)
def test_the_affine_is_true_and_the_inverse_restores(case, ndim, device):
    for grid in AFFINES:
        source = case.source(ndim, grid)
        result = (
            applied(case, source)
            if device == "cpu"
            else first(case.dictionary(ndim)(mi.ToDeviced("image", device)(case.item(source))))["image"]
        )
        back = mi.invert(result, intensity=True)
        assert result.device.type == back.device.type == device
        assert_round_trip(case, result, back, source)
        if case.intensity:
            continue
        points = voxel_indices(result.shape[1:])
        said = mi.invert_points(points, result) if case.bends else mapped(points, result, source)
        inside = within(said, source.shape[1:], -1e-6 if case.exact else 0.5)
        if "Zoom" in case.name or case.name == "CropForeground":  # these pad where the source has voxels
            inside &= values(mi.replay(mi.coverage(result), result)).ravel() & within(said, source.shape[1:], 1)
        np.testing.assert_allclose(values(result).reshape(ndim, -1).T[inside], said[inside], atol=1e-3)


@each_case_and_dimension
def test_both_forms_replay_and_points_agree(case, ndim):
    source = case.source(ndim)
    result = applied(case, source)
    transform = case.array(ndim)
    alone = case.call(transform, source)
    assert torch.equal(alone, result)
    assert_on_grid(alone, result)
    assert_round_trip(case, alone, transform.inverse(alone, intensity=True), source)
    if not case.intensity:
        assert torch.equal(mi.replay(source, like=result, mode="recorded"), result)
    points = voxel_indices(source.shape[1:])[::7] + 0.3 * (not case.flat)
    returned = mi.invert_points(mi.replay_points(points, result), result)
    np.testing.assert_allclose(returned, points, atol=1e-4 if case.bends else 1e-9)


@each_case
def test_input_and_output_are_independent(case):
    source = case.source(case.dimensions[0])
    source.meta["pixdim"] = np.ones(8)
    kept = source.clone()
    for changes in [{}, {"prob": 0.0}] if "prob" in case.arguments else [{}]:
        result = applied(case, source, **changes)
        entries = copy.deepcopy(result.applied_operations)
        for output in (
            mi.invert(result),
            case.dictionary(source.ndim - 1, **changes).inverse({"image": result})["image"],
        ):
            output += 1000
            assert output.applied_operations == []
        assert result.applied_operations == entries
        assert result.max() < 1000
        result += 1
        result.affine[0, 0] += 1
        assert torch.equal(source, kept) and torch.equal(source.affine, kept.affine)
        assert source.applied_operations == [] and (source.meta["pixdim"] == 1).all()


@pytest.mark.parametrize("case", [case for case in CASES if not case.intensity], ids=str)
def test_labels_keep_their_dtype_and_values(case):
    source = case.source(case.dimensions[0])
    labels = source.long() % 2 + 2**53
    changes = {} if case.exact else {"mode": "nearest"}
    changes |= {"mode": "edge"} if case.name in ("DivisiblePad", "CropForeground") else {}
    result = first(case.dictionary(source.ndim - 1, **changes)(case.item(source) | {"image": labels}))["image"]
    back = mi.invert(result)
    assert result.dtype == back.dtype == torch.int64
    assert set(np.unique(values(result)).tolist()) - {5} == {2**53, 2**53 + 1}
    assert set(np.unique(values(back)).tolist()) - {0} == {2**53, 2**53 + 1}


def form_of(value):
    """Keys, lengths and types, which must all be plain."""
    if type(value) is dict:
        assert all(type(key) is str for key in value)
        return {key: form_of(item) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(map(form_of, value))
    assert type(value) in (str, int, float, bool)
    return type(value)


@each_case_and_dimension
def test_entries_are_plain_and_of_one_form(case, ndim):
    source = case.source(ndim)
    results = [applied(case, source), applied(case, case.source(ndim, "oblique", 3))]
    results += [applied(case, source, prob=0.0)] if "prob" in case.arguments else []
    (entry,), *others = traces = [result.applied_operations for result in results]
    assert (entry["class"], entry["orig_size"]) == (case.name + "d", source.shape[1:])
    assert "mode" in entry and "id" not in entry
    assert all(form_of(other) == form_of(entry) for (other,) in others)

    file = io.BytesIO()
    torch.save(entry, file)
    file.seek(0)
    assert torch.load(file, weights_only=True) == entry
    collated = torch.utils.data.default_collate(traces)
    for result, entries in zip(results, mi.decollate_batch(collated, detach=False)):
        trace = mi.Trace.of(result)
        assert mi.Trace.of(MetaTensor(result.as_tensor(), result.affine, applied_operations=entries)) == trace
        assert mi.Trace.from_json(trace.to_json()) == trace
        assert torch.equal(mi.invert(result, like=mi.Trace.from_json(trace.to_json())), mi.invert(result, like=trace))


@each_case
def test_a_rebuilt_or_unpickled_transform_inverts(case):
    ndim = case.dimensions[0]
    source, transform = case.source(ndim), case.dictionary(ndim)
    before = pickle.dumps(transform)
    result = first(transform(case.item(source)))
    assert isinstance(transform, mt.Randomizable) or pickle.dumps(transform) == before
    assert torch.equal(first(pickle.loads(before)(case.item(source)))["image"], result["image"])
    for twin in (case.dictionary(ndim), pickle.loads(pickle.dumps(transform)), copy.deepcopy(transform)):
        assert_round_trip(case, result["image"], twin.inverse(result, intensity=True)["image"], source)


class EveryCase(torch.utils.data.Dataset):
    """Two items of different grids for each case, brought to one size."""

    def __len__(self):
        return 2 * len(CASES)

    def source(self, index):
        case = CASES[index // 2]
        return case, case.source(case.dimensions[0], ("LPS", "oblique")[index % 2], 3 * (index % 2))

    def __getitem__(self, index):
        case, source = self.source(index)
        steps = [case.dictionary(source.ndim - 1), mi.ResizeWithPadOrCropd("image", 21), mi.EnsureTyped("image")]
        return {"image": first(mi.Compose(steps)(case.item(source)))["image"]}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("context", [None, "fork", "spawn"])
@pytest.mark.parametrize("loader", [torch.utils.data.DataLoader, monai.data.DataLoader], ids=["torch", "monai"])
def test_round_trip_through_a_data_loader(loader, context, device):
    dataset = EveryCase()
    mi.Rotate((0.1, 0.2, 0.3))(torch.zeros(1, 64, 64, 64))  # the parent's threads have run before any fork
    workers = {"num_workers": 1, "multiprocessing_context": context} if context else {}
    for number, batch in enumerate(loader(dataset, batch_size=2, **workers)):
        images = mi.EnsureTyped("image", device=device)(batch)["image"]
        results = mi.invert(images.as_tensor(), like=images, mode="linear", intensity=True)
        for index, (back, item) in enumerate(zip(results, monai.data.decollate_batch(images), strict=True)):
            case, source = dataset.source(2 * number + index)
            assert back.device.type == device
            assert_round_trip(case, item, back, source)
    assert number == len(CASES) - 1
