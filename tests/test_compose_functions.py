"""Transforms that a user's function calls belong to the pipeline that holds the function."""

import functools

import monai.transforms as mt
import pytest

import monai_inv as mi
from tests.images import assert_on_grid, assert_restored, ramp


def respace(library, item):
    return library.Compose([library.Spacingd("image", 1.5), library.Flipd("image", 1)])(item)


class Respacer:
    def __init__(self, library):
        self.library = library

    def __call__(self, item):
        return respace(self.library, item)


CALLERS = {
    "lambda": lambda library: lambda item: respace(library, item),
    "partial": lambda library: functools.partial(respace, library),
    "object": Respacer,
    "Lambdad": lambda library: mt.Lambdad("image", lambda image: library.Spacing(1.5)(image)),
}


@pytest.mark.parametrize("library", [mi, mt])
@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("later", [[], [mi.Flipd("image", 0)]], ids=["alone", "first"])
def test_the_inverse_goes_back_to_where_the_function_began(library, caller, later):
    def pipeline():
        return mi.Compose([CALLERS[caller](library), *later])

    start = mi.BorderPadd("image", 2)({"image": ramp()})
    item = pipeline()(start)
    for restored in (pipeline().inverse(item), mi.Invertd("image", pipeline(), nearest_interp=False)(item)):
        assert_restored(restored["image"], start["image"])
        assert len(restored["image"].applied_operations) == 1
    assert_restored(mi.invert(item["image"]), ramp())


def test_a_pipeline_that_ran_twice_is_undone_once():
    pipeline = mi.Compose([lambda image: mi.BorderPad(1)(mi.Flip(0)(image))])
    once = pipeline(ramp())
    assert_restored(pipeline.inverse(pipeline(once)), once)


def test_another_function_does_not_claim_the_entries():
    start = mi.Compose([lambda image: mi.Spacing(1.5)(image)])(ramp())
    pipeline = mi.Compose([lambda image: image * 2, mi.Flip(0)])
    assert_on_grid(pipeline.inverse(pipeline(start)), start)


def test_notes_survive_a_batch():
    pipeline = mi.Compose([Respacer(mi), mi.Flipd("image", 0)])
    batch = mi.list_data_collate([pipeline({"image": ramp()}) for _ in range(2)])
    assert_restored(pipeline.inverse(mi.decollate_batch(batch)[1])["image"], ramp())


@pytest.mark.parametrize("library", [mi, mt])
def test_in_monais_compose_a_function_is_known_by_the_transforms_it_names(library):
    spacing = library.Spacingd("image", 1.5)
    pipeline = mt.Compose([lambda item: spacing(item), mt.Flipd("image", 0)])
    restored = mi.Invertd("image", pipeline, nearest_interp=False)(pipeline({"image": ramp()}))
    assert_restored(restored["image"], ramp())


def test_a_function_that_names_a_transform_but_skips_it_claims_nothing():
    flip, start = mt.Flipd("image", 2), mt.Flipd("image", 0)({"image": ramp()})
    pipeline = mi.Compose([lambda item: flip(item) if "flip" in item else item, mi.Flipd("image", 1)])
    assert_restored(pipeline.inverse(pipeline(start))["image"], start["image"])


@pytest.mark.parametrize("library", [mi, mt])
def test_a_new_key_goes_back_to_where_the_pipeline_began(library):
    start = library.BorderPadd("image", 2)({"image": ramp()})
    pipeline = mi.Compose([lambda item: item | {"low": library.Spacing(2)(item["image"]), "new": mi.Flip(0)(ramp())}])
    restored = pipeline.inverse(pipeline(start))
    assert_restored(restored["low"], start["image"])
    assert_restored(restored["new"], ramp())


def test_a_function_may_give_a_tuple_or_pick_from_a_dictionary():
    start = mi.BorderPad(2)(ramp())
    both = mi.Compose([lambda image: (mi.Flip(0)(image), mi.Spacing(2)(image)), mi.Flip(1)])
    for restored in both.inverse(both(start)):
        assert_restored(restored, start)
    pick = mi.Compose([lambda item: item["image"], mi.Flip(1)])
    assert_restored(pick.inverse(pick({"image": start})), start)


@pytest.mark.parametrize("container", [mi.OneOf, mi.RandomOrder, mt.OneOf, mt.Compose, mi.Compose])
@pytest.mark.parametrize("earlier", [[], [mi.Flipd("image", 1)]], ids=["first", "between"])
def test_functions_in_a_container(container, earlier):
    functions = [lambda item, axis=axis: mi.Flipd("image", axis)(item) for axis in (0, 2)]
    pipeline = mi.Compose([*earlier, container(functions), mi.Flipd("image", 1)])
    start = mi.BorderPadd("image", 2)({"image": ramp()})
    for seed in range(3):
        restored = pipeline.inverse(pipeline.set_random_state(seed)(start))["image"]
        assert_restored(restored, start["image"])
        assert len(restored.applied_operations) == 1


def test_a_call_that_wrote_nothing_leaves_an_earlier_calls_entries():
    def on_image(transform):
        return lambda item: item | {"image": transform(item["image"])}

    before = mi.Compose([on_image(mi.Flip(0))])
    after = mi.Compose([on_image(mt.ShiftIntensity(0)), mi.Flipd("image", 1)])
    start = before({"image": ramp()})
    restored = after.inverse(after(start))
    assert_restored(restored["image"], start["image"])
    assert_restored(before.inverse(restored)["image"], ramp())


def test_nested_functions_each_keep_their_entries():
    inner = mi.Compose([lambda image: mi.BorderPad(1)(mi.Flip(0)(image))])
    outer = mi.Compose([lambda image: inner(mi.Flip(2)(image))])
    assert_restored(outer.inverse(outer(ramp())), ramp())
    assert_restored(inner.inverse(outer(ramp())), mi.Flip(2)(ramp()))


class OrientedSpacingd(mi.Spacingd):
    def __call__(self, item, lazy=None):
        return super().__call__(mi.Orientationd(self.keys, "RAS")(item))


class OrientedCompose(mi.Compose):
    def __call__(self, item, lazy=None):
        return super().__call__(mi.Orientationd("image", "RAS")(item))


class OwnFlipd(mt.MapTransform, mt.InvertibleTransform):
    def __call__(self, item):
        return mt.Flipd(self.keys, 0)(item)

    def inverse(self, item):
        return mt.Flipd(self.keys, 0).inverse(item)


@pytest.mark.parametrize(
    "first",
    [
        OrientedSpacingd("image", 1.5),
        OrientedCompose([mi.Spacingd("image", 1.5)]),
        OwnFlipd("image"),
        mt.Lambdad("image", lambda image: mi.Flip(0)(image), inv_func=lambda image: mi.Flip(0)(image)),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_a_class_that_calls_other_transforms_leaves_no_entry_behind(first):
    pipeline = mi.Compose([first, mi.Flipd("image", 1)])
    restored = pipeline.inverse(pipeline({"image": ramp()}))["image"]
    assert_restored(restored, ramp())
    assert restored.applied_operations == []


def test_monai_can_still_undo_what_a_function_called():
    flip = mt.Flipd("image", 0)
    assert_restored(flip.inverse(mi.Compose([lambda item: flip(item)])({"image": ramp()}))["image"], ramp())


def test_notes_survive_json():
    trace = mi.Trace.of(mi.Compose([Respacer(mi)])({"image": ramp()})["image"])
    assert [entry["class"] for entry in trace.entries] == ["Respacer", "Spacingd", "Flipd"]
    assert mi.Trace.from_json(trace.to_json()).entries == trace.entries


def test_an_image_that_a_function_hands_out_is_left_as_it_is():
    atlas = mi.Flip(0)(ramp())
    mi.Compose([lambda item: item | {"atlas": atlas}])({"image": ramp()})
    assert len(atlas.applied_operations) == 1
