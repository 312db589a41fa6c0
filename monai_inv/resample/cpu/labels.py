"""The label that has most linear weight in a cell, for eight cells at once."""

from typing import Any

import numpy as np

from monai_inv.resample.cpu.access import load, save
from monai_inv.resample.cpu.elements import new_scratch
from monai_inv.resample.cpu.jit import inlined
from monai_inv.resample.cpu.lanes import WIDTH, any_of, spread, where
from monai_inv.resample.cpu.taps import TOLERANCE

CORNERS = 8


def comparable(dtype: np.dtype) -> np.dtype:
    """A type that holds these labels exactly, and is as wide as their weights where it can be."""
    return np.dtype(np.float32) if dtype.itemsize <= 2 else dtype


def new_corners(members: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """For each thread, room for the label and the weight at each corner of each cell."""
    shape = (members, CORNERS * WIDTH)
    return new_scratch(shape, comparable(dtype)), new_scratch(shape, np.float32)


@inlined
def corners_of(corners: tuple, member: int) -> tuple:
    return corners[0][member], corners[1][member]


@inlined
def _share(far: int, fraction: Any) -> Any:
    return fraction if far else np.float32(1) - fraction


@inlined
def heaviest(corners: tuple, fractions: tuple) -> Any:
    """Of the labels in `corners`, in C order; the lowest on ties."""
    labels, weights = corners
    winner = load(labels, 0)
    mixed = winner != winner
    for corner in range(1, CORNERS):
        mixed = mixed | (load(labels, corner * WIDTH) != winner)
    if not any_of(mixed):
        return winner
    for corner in range(CORNERS):
        across = _share(corner >> 2, fractions[0]) * _share((corner >> 1) & 1, fractions[1])
        save(weights, corner * WIDTH, across * _share(corner & 1, fractions[2]))
    most = spread(np.float32(-1))
    for corner in range(CORNERS):
        label, total = load(labels, corner * WIDTH), load(weights, corner * WIDTH)
        for other in range(CORNERS):  # the first corner with a label gets all its weight
            if other > corner:
                total = total + where(load(labels, other * WIDTH) == label, load(weights, other * WIDTH), 0.0)
        wins = (total > most + TOLERANCE) | ((total >= most - TOLERANCE) & (label < winner))
        winner, most = where(wins, label, winner), where(wins, total, most)
    return winner
