"""Collation and test-time augmentation."""

import monai.data
import monai.transforms as mt
import torch

import monai_inv as mi
from benchmarks.breadth.inputs import volume
from benchmarks.breadth.job import Job


def same_images(name, ours, theirs):
    ours, theirs = (each[-1] if isinstance(each, list) else each for each in (ours, theirs))
    return torch.equal(ours["image"].as_tensor(), theirs["image"].as_tensor())


def collation_jobs(size):
    def items(library, growth):
        return [library.Flipd("image")({"image": volume((size + growth * n, size, size))}) for n in range(8)]

    batches = [tools.list_data_collate(items(library, 0)) for tools, library in ((mi, mi), (monai.data, mt))]
    inputs = {
        "list_data_collate": (items(mi, 0), items(mt, 0)),
        "pad_list_data_collate": (items(mi, 1), items(mt, 1)),
        "decollate_batch": batches,
    }
    for name, (ours, theirs) in inputs.items():

        def call(tools, data, name=name):
            """MONAI's padding writes into the items."""
            return lambda: getattr(tools, name)([dict(item) for item in data] if isinstance(data, list) else data)

        yield Job(f"{name}, 8 of {size}^3", call(mi, ours), {"MONAI": call(monai.data, theirs)}, same_images, False)


def tta_job(shape, classes):
    image, scores = volume(shape), volume(shape, classes).as_tensor().softmax(dim=0)

    def augment(tools, library):
        views = [library.RandFlipd("image", 0.5, 0), library.RandRotated("image", 0.3, prob=1, padding_mode="zeros")]
        tta = tools.TestTimeAugmentation(
            library.Compose(views),
            batch_size=1,
            inferrer_fn=lambda batch: scores[None].clone(),
            orig_key="image",
            nearest_interp=False,
            progress=False,
        )
        return lambda: tta({"image": image}, num_examples=8)

    def check(name, ours, theirs):
        """The draws differ; but at the centre, which every view sees, both means are probabilities."""
        centre = (slice(None), *(n // 2 for n in shape))
        return all(abs(float(result[1][centre].sum()) - 1) < 1e-4 for result in (ours, theirs))

    title = f"TestTimeAugmentation, 8 views, {classes} classes, {'x'.join(map(str, shape))}"
    return Job(title, augment(mi, mi), {"MONAI": augment(monai.data, mt)}, check)


def jobs(wanted):
    yield from (job for size in (32, 96) for job in collation_jobs(size) if wanted(job.title))
    views = (((32, 32, 32), 3), ((1024, 1024), 2), ((200, 200, 14), 3), ((40, 44, 36), 105))
    yield from (job for job in (tta_job(*each) for each in views) if wanted(job.title))
