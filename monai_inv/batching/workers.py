"""Starting DataLoader workers under forkserver and spawn, where a worker inherits neither imports nor memory."""

import copy
import copyreg
import functools
import io
import multiprocessing
import pickle
from collections.abc import Callable
from multiprocessing import forkserver
from multiprocessing.context import BaseContext, get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from monai.data import SmartCacheDataset
from torch.multiprocessing.reductions import rebuild_storage_filename
from torch.utils.data._utils import worker

_PACKAGE = __name__.partition(".")[0]
# A smaller storage is copied to each worker. A larger one moves to shared memory, at the cost of one memory mapping.
_MIN_SHARED_BYTES = 2**18


class WorkerEntryPoint:
    """Wraps the function that torch's workers run. Unpickling it imports this package, which registers its collation.

    Args:
        function: torch's worker loop.
    """

    def __init__(self, function: Callable) -> None:
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __reduce__(self) -> tuple:
        # A process is pickled before the fork server is asked for it, so this is in time.
        if getattr(get_spawning_popen(), "method", None) == "forkserver":
            _preload_in_fork_server()
        return _get_worker_loop, ()


def _get_worker_loop() -> Callable:
    return worker._worker_loop


def _preload_in_fork_server() -> None:
    """Have the fork server import the package once, instead of each worker in each epoch."""
    server: Any = forkserver._forkserver
    with server._lock:
        if _PACKAGE not in server._preload_modules:
            server._preload_modules = [*server._preload_modules, _PACKAGE]
            # A running server cannot import more. It keeps serving its children, and a new one is started.
            server._forkserver_pid = None


def create_worker_context(context: BaseContext | None) -> BaseContext:
    """A copy of `context`, or of the default one, whose processes can receive a cached dataset."""
    default_method = multiprocessing.get_all_start_methods()[0]
    method = (context or multiprocessing).get_start_method(allow_none=True) or default_method
    worker_context: Any = copy.copy(multiprocessing.get_context(method))
    worker_context.Process = functools.partial(_create_process, worker_context.Process)
    return worker_context


def _create_process(process_class: type, target: Callable, args: tuple) -> Any:
    return process_class(target=_WorkerCall(target, *args))


class _WorkerCall(functools.partial):
    """The target of a worker with its arguments, pickled by `_DatasetPickler`."""

    def __reduce__(self) -> tuple:
        buffer = io.BytesIO()
        _DatasetPickler(buffer).dump(functools.partial(self.func, *self.args))
        return pickle.loads, (buffer.getvalue(),)


class _DatasetPickler(ForkingPickler):
    """torch sends a file descriptor for each tensor, and a fork server accepts 256: too few for a `CacheDataset`."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, SmartCacheDataset):
            # A worker only reads the cache. The thread that replaces items stays in this process.
            state = vars(value) | {"_update_lock": None, "_replace_mgr": None, "_replacements": []}
            return copyreg.__newobj__, (type(value),), state  # type: ignore[attr-defined]
        if type(value) is torch.UntypedStorage and value.device.type == "cpu" and value.nbytes():
            return _reduce_storage(value)
        return NotImplemented


def _reduce_storage(storage: Any) -> Any:
    if storage.is_shared() and not getattr(storage, "_is_shared_by_name", False):
        return NotImplemented  # the user shares it, and other processes must keep seeing the same memory
    if storage.nbytes() < _MIN_SHARED_BYTES:
        return _rebuild_storage, (bytearray(torch.empty(0, dtype=torch.uint8).set_(storage).numpy().data),)
    handle = storage._share_filename_cpu_()
    storage._is_shared_by_name = True
    storage._shared_incref()  # the worker's `rebuild_storage_filename` releases this reference
    return rebuild_storage_filename, (type(storage), *handle)


def _rebuild_storage(content: bytearray) -> torch.UntypedStorage:
    return torch.frombuffer(content, dtype=torch.uint8).clone().untyped_storage()
