"""Making a run repeatable, without disturbing the caller's transforms or the global generators."""

import contextlib
import copy
import random
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from monai.transforms import Randomizable

from monai_inv.tta.drawing import may_vary


@contextlib.contextmanager
def seeded_copies(transforms: Sequence, seed: int | None) -> Iterator[list]:
    """Seeded copies of `transforms`. Meanwhile the global generators are seeded too, for functions and for dropout."""
    generator = np.random.default_rng(seed)

    def next_seed() -> int:
        return int(generator.integers(2**32 - 1))

    # Transforms that were never seeded share `Randomizable.R`.
    shared = (np.random, Randomizable.R)
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus))
        for state in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            state.manual_seed(next_seed())
        for legacy in shared:
            stack.callback(legacy.set_state, legacy.get_state())
            legacy.seed(next_seed())
        stack.callback(random.setstate, random.getstate())
        random.seed(next_seed())
        copies = [copy.deepcopy(transform) if may_vary(transform) else transform for transform in transforms]
        for twin, transform in zip(copies, transforms):
            if twin is not transform and isinstance(twin, Randomizable):
                twin.set_random_state(next_seed())
        yield copies
