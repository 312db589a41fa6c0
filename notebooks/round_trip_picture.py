"""Draws the picture in the README: `python notebooks/round_trip_picture.py docs/images/round-trip.png`."""

import io
import sys

import brain
import torch
from PIL import Image

import monai_inv as mi

axial = mi.Compose([mi.SpatialCrop(roi_slices=[slice(None), slice(None), slice(84, 85)]), mi.SqueezeDim(-1)])
scan, truth = map(axial, brain.template().values())
scan.applied_operations = []  # the slice is the source

image = mi.Compose([mi.Spacing(1.5), mi.Rotate(0.4), mi.CenterSpatialCrop((108, 128))])(scan)
means = torch.stack([scan[truth == tissue].mean() for tissue in range(4)]).as_tensor()
scores = -((image.as_tensor() - means.view(-1, 1, 1)) ** 2)  # the nearest mean intensity stands in for a network

figures = [
    mi.plot(scan, title="The scan"),
    mi.plot(image, title="What the model sees"),
    mi.plot(image, scores, title="Its scores"),
    mi.plot(scan, mi.invert(scores, like=image, argmax=True), title="invert(scores, like=image, argmax=True)"),
]
width, height = 370, 430
sheet = Image.new("RGB", (len(figures) * width, height), "white")
for position, figure in enumerate(figures):
    figure.legends.clear()
    figure.axes[0].set_title("x".join(map(str, (scan, image, image, scan)[position].shape[1:])), fontsize=10, pad=16)
    figure.set_size_inches(width / 100, height / 100)
    figure.savefig(png := io.BytesIO(), dpi=100)
    sheet.paste(Image.open(png), (position * width, 0))
sheet.quantize(128).save(sys.argv[1], optimize=True)
