"""Three ways to send the work on CPU tensors to the Triton kernels: interpreted, compiled only, or on a GPU."""

import contextlib
import functools
from unittest import mock

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

from monai_inv.resample import accumulate, executor, portable, values
from monai_inv.resample.gpu import launching, packing

_interpreted = functools.cache(InterpretedFunction)


def without_kernels():
    """Sends every plan to the torch executor."""
    return mock.patch.object(executor.import_gpu_module("executor"), "can_locate", lambda plan: False)


@contextlib.contextmanager
def _on_every_device():
    with contextlib.ExitStack() as stack:
        for module in (executor, accumulate, values):
            stack.enter_context(mock.patch.object(module, "runs_triton", lambda device: True))
        stack.enter_context(mock.patch.object(executor.cpu, "execute", portable.execute))  # as for a CUDA tensor
        stack.callback(launching._call_cached.cache_clear)  # its launches depend on the block sizes
        launching._call_cached.cache_clear()
        yield


def _span(tensor):
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize - 1


@contextlib.contextmanager
def _strict_memory(tensors):
    """As unforgiving as a GPU: an access outside `tensors` fails, and lanes that are masked out load NaN or -1."""
    firsts, lasts = np.array([_span(tensor) for tensor in tensors], np.uint64).T
    builder = interpreter_builder
    load, store, update = builder.create_masked_load, builder.create_masked_store, builder.create_atomic_rmw

    def check(pointers, mask):
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        assert not used.size or ((firsts <= used.min()) & (used.max() <= lasts)).any(), "an access is out of bounds"

    def strict_load(pointers, mask, other, *arguments):
        check(pointers, mask)
        loaded = load(pointers, mask, other, *arguments)
        if other is None and not mask.data.all():
            loaded.data.view(f"i{loaded.data.itemsize}")[~mask.data] = -1
        return loaded

    def strict_store(pointers, value, mask, *arguments):
        check(pointers, mask)
        return store(pointers, value, mask, *arguments)

    def strict_update(operation, pointers, value, mask, *arguments):
        check(pointers, mask)
        return update(operation, pointers, value, mask, *arguments)

    strict = {
        "create_masked_load": strict_load,
        "create_masked_store": strict_store,
        "create_atomic_rmw": strict_update,
    }
    with mock.patch.multiple(builder, **strict):
        yield


@contextlib.contextmanager
def interpreting(real_blocks=False):
    """Under the interpreter that TRITON_INTERPRET=1 selects. Yields the names of the kernels, as they are launched.

    The variable itself is read on import, and would rule out compiling in the same process. Time goes by the number
    of programs, so unless `real_blocks` a tile covers the output, up to 2**15 elements.
    """
    launched, choose_tile, create_splat = [], packing._choose_tile, interpreter_builder.create_splat

    def choose_large_tile(row_counts, order, block_size):
        return choose_tile(row_counts, order, min(2 ** sum((n - 1).bit_length() for n in row_counts), 2**15))

    def run(kernel, *arguments, grid, **options):
        launched.append(kernel.fn.__name__)
        named = dict(zip(kernel.arg_names, arguments))
        if "plan" in named and not real_blocks:
            starts = (0, int(named["plan"][packing.header.NEAREST_PLAN.value]))
            tile_bits = [named["plan"][start + packing.header.TILE_BITS.value :][:3].sum() for start in starts]
            options["BLOCK"] = 2 ** int(max(tile_bits))
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        with np.errstate(all="ignore"), _strict_memory(tensors):  # discarded lanes compute with anything
            return _interpreted(kernel.fn).run(*arguments, grid=grid, **options)

    def splat(block_type, scalar):
        """The interpreter labels a comparison with the type of its operands, and would broadcast it in that type."""
        block = create_splat(block_type, scalar)
        block.data = block.data.astype(bool) if scalar.data.dtype == bool else block.data
        return block

    def call(function, *arguments, **options):
        return _interpreted(function.fn).rewrite()(*arguments, **options)

    with (
        _on_every_device(),
        mock.patch.multiple(JITFunction, run=run, __call__=call),
        mock.patch.object(interpreter_builder, "create_splat", splat),
        mock.patch.object(packing, "_choose_tile", choose_tile if real_blocks else choose_large_tile),
    ):
        yield launched


@contextlib.contextmanager
def compiling(capability):
    """Each launch goes through Triton's own handling of arguments and is compiled, but not run. Yields the binaries."""
    target, compiled, run = GPUTarget("cuda", capability, 32), [], JITFunction.run
    card = mock.Mock(get_current_target=lambda: target, get_current_device=lambda: f"sm_{capability}")

    def warm_up(kernel, *arguments, **options):
        compiled.append(run(kernel, *arguments, **{**options, "warmup": True}))

    with (
        _on_every_device(),
        mock.patch.object(JITFunction, "run", warm_up),
        mock.patch.object(type(driver), "active", card),
    ):
        yield compiled


class _MoveToGpu(torch.autograd.Function):
    """Unlike `Tensor.cuda`, this keeps any strides."""

    @staticmethod
    def forward(context, tensor):
        moved = torch.empty(0, dtype=tensor.dtype, device="cuda")
        return moved.set_(tensor.untyped_storage().cuda(), tensor.storage_offset(), tensor.shape, tensor.stride())

    @staticmethod
    def backward(context, gradient):
        return gradient.cpu()


@contextlib.contextmanager
def on_the_gpu():
    """The voxels go to the GPU with their strides, and the result comes back. Yields as `interpreting` does."""
    launched, run, gpu = [], JITFunction.run, executor.import_gpu_module("executor")
    execute = gpu.execute

    def execute_on_gpu(plan, voxels, *arguments):
        result = execute(plan, voxels if voxels.is_cuda else _MoveToGpu.apply(voxels), *arguments)
        assert result.is_cuda
        return result.to(voxels.device)

    def recorded(kernel, *arguments, **options):
        launched.append(kernel.fn.__name__)
        return run(kernel, *arguments, **options)

    with (
        mock.patch.object(executor, "runs_triton", lambda device: True),
        mock.patch.object(executor.cpu, "execute", portable.execute),
        mock.patch.object(gpu, "execute", execute_on_gpu),
        mock.patch.object(JITFunction, "run", recorded),
    ):
        yield launched
