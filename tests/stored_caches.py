"""The dataset whose cache files `data/caches/` holds, one directory for each format version. Its scan is gone."""

import monai_inv as mi

ITEMS = [{"image": "scans/ct.nii"}]


def create_pipeline(pixdim=2.0):
    load = mi.LoadImaged("image", ensure_channel_first=True)
    del load._loader.readers[:-1]  # the others depend on the installed packages, and the names of format 1 on them
    return mi.Compose([load, mi.Spacingd("image", pixdim), mi.ScaleIntensityRanged("image", 0, 100)])
