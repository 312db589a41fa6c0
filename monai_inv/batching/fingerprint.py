"""A digest of what an object is and does, equal in every process.

A pickle cannot serve: it refuses lambdas, names a function without its body, and varies with memory addresses.
"""

import copyreg
import hashlib
import importlib.metadata
import site
import sys
import sysconfig
import threading
import types
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cache, cached_property, lru_cache, partial, partialmethod
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import monai.transforms
import numpy as np
import torch
from monai.data import ImageReader, NibabelReader
from monai.transforms import Randomizable

from monai_inv.errors import MonaiInvError
from monai_inv.tensors import unwrap
from monai_inv.transforms.origins import names_in

_LITERALS = (type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes)
_STATELESS = (type(threading.Lock()), type(threading.RLock()), threading.local)
_LAZY_IMPORT: Any = getattr(types, "LazyImportType", ())
# Attributes that a call sets, and that no later result depends on.
_CALL_STATE: dict[type, set[str]] = {
    Randomizable: {"R", "_do_transform", "_latest_draws"},
    ImageReader: {"filenames", "has_series"},
    monai.transforms.SaveImage: {"_data_index", "_source_of_output", "writer_obj"},
    monai.transforms.SavitzkyGolaySmooth: {"img_t"},
    monai.transforms.RangePush: {"depth"},
}
# A reader's first call sets these. They count with their initial value, as in the names of stored cache files.
_READER_SETUP_FLAGS = {"_setup_done": False, "_nvimgcodec_available": False}
_LIBRARY_DIRECTORIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
# Libraries however they were installed, editable installs included.
_DEPENDENCIES = ("monai", "monai_inv", "nibabel", "numba", "numpy", "torch")
_MAX_REREAD_BYTES, _MAX_REREAD_LENGTH = 2**16, 256
_METHOD_TYPES = (FunctionType, staticmethod, classmethod, property, partial, partialmethod)


def fingerprint(value: Any) -> bytes:
    """A hexadecimal digest of `value`.

    Functions and classes of installed packages count by name and package version. Your own count by their code,
    defaults and closures, and by the global variables that they name.
    """
    return _Digester().digest(value).hex()[:32].encode()


def compute_portable_fingerprint(value: Any) -> bytes:
    """As `fingerprint`, but the same for any versions of the packages and any set of optional readers."""
    return _Digester(is_portable=True).digest(value).hex()[:32].encode()


def compute_fingerprint_with_versions(value: Any, versions: Mapping[str, str]) -> bytes:
    """What `fingerprint` would give with these `versions` of some packages."""
    return _Digester(versions).digest(value).hex()[:32].encode()


def compute_change_token(value: Any) -> bytes:
    """A digest that tells, within one process, whether `value` has changed. It skips what is large."""
    return _Digester(reads_all=False).digest(value)


class _Version(NamedTuple):
    """Stands for the version of an installed package."""

    package: str


class _Digester:
    def __init__(
        self, versions: Mapping[str, str] | None = None, is_portable: bool = False, reads_all: bool = True
    ) -> None:
        self._versions, self._is_portable, self._reads_all = versions or {}, is_portable, reads_all
        # Holding each object keeps its id from being used again.
        self._seen: dict[int, tuple[Any, bytes]] = {}

    def _describe_version(self, package: str) -> str:
        if self._is_portable or package in sys.stdlib_module_names:
            return f"{package} "
        return f"{package} {self._versions.get(package, getattr(sys.modules.get(package), '__version__', ''))}"

    def digest(self, value: Any) -> bytes:
        if type(value) is _Version:
            value = self._describe_version(value.package)
        if type(value) in _LITERALS:
            return hashlib.sha256(ascii(value).encode()).digest()
        if id(value) not in self._seen:
            self._seen[id(value)] = value, b"cycle"
            hasher = hashlib.sha256(type(value).__qualname__.encode())
            for part in self._parts(value):
                hasher.update(hashlib.sha256(part).digest() if type(part) is memoryview else self.digest(part))
            self._seen[id(value)] = value, hasher.digest()
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Any:
        if not self._reads_all and type(value) in (list, tuple, dict, set) and len(value) > _MAX_REREAD_LENGTH:
            return id(value), len(value)
        if not self._reads_all and isinstance(value, torch.nn.Module):
            return (
                id(value),
                value.training,
                sum(each._version for each in value.parameters() if not each.is_inference()),
            )
        if type(value) in (list, tuple):
            return value
        if type(value) in (dict, MappingProxyType):
            return value.items()
        if isinstance(value, (set, frozenset)):
            return sorted(map(self.digest, value))
        if not self._reads_all and isinstance(value, (torch.Tensor, np.ndarray)) and value.nbytes > _MAX_REREAD_BYTES:
            is_versioned = isinstance(value, torch.Tensor) and not value.is_inference()
            return id(value), value._version if is_versioned else 0  # type: ignore[union-attr]
        if self._is_portable and isinstance(value, monai.transforms.LoadImage):
            *others, preferred = value.readers
            return type(value), vars(value) | {"readers": [*filter(_is_always_present, others), preferred]}
        if isinstance(value, torch.Tensor):
            voxels = unwrap(value).detach().to_dense().cpu().contiguous().reshape(-1)
            raw = memoryview(voxels.view(torch.uint8).numpy()) if voxels.numel() else None
            return str(value.dtype), str(value.device), tuple(value.shape), raw, vars(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return str(value.dtype), value.shape, memoryview(value.tobytes())
        if isinstance(value, Enum):
            return type(value).__qualname__, value.name, value.value
        if isinstance(value, _STATELESS):
            return ()
        return _code_parts(value) or _state_parts(value)


def _is_always_present(reader: ImageReader) -> bool:
    """The NIfTI reader, which has the options that all default readers share; or a reader that the user registered."""
    return type(reader) is NibabelReader or type(reader).__module__.partition(".")[0] not in _DEPENDENCIES


def _code_parts(value: Any) -> tuple | None:
    if isinstance(value, ModuleType):
        return value.__name__, _library_version(value.__name__)
    if isinstance(value, CodeType):
        signature = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
        return value.co_code, value.co_consts, value.co_names, signature
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, (staticmethod, classmethod)):
        return (value.__func__,)
    if isinstance(value, (property, cached_property)):
        return (value.fget if isinstance(value, property) else value.func,)
    if isinstance(value, FunctionType):
        return _function_parts(value)
    if isinstance(value, type):
        if version := _library_version(value.__module__):
            return value.__module__, value.__qualname__, version
        members = {name: member for name, member in vars(value).items() if _is_user_defined(name, member)}
        return value.__qualname__, value.__bases__, members
    if hasattr(type(value), "cache_info"):  # functools.cache
        return (value.__wrapped__,)
    return None


def _is_user_defined(name: str, member: Any) -> bool:
    """Whether a class member is the author's. The interpreter stores its own under dunder names, and in `_abc_impl`."""
    if not (name.startswith("__") and name.endswith("__")):
        return name != "_abc_impl"
    if name.startswith("__annotate"):  # evaluates the annotations, which do not affect a result
        return False
    return isinstance(member, _METHOD_TYPES) or hasattr(member, "__wrapped__")


def _function_parts(function: FunctionType) -> tuple:
    version = _library_version(function.__module__)
    if version and "<" not in function.__qualname__:
        return function.__module__, function.__qualname__, version
    closure = []
    for cell in function.__closure__ or ():
        try:
            closure.append(cell.cell_contents)
        except ValueError:  # a variable that is not assigned yet
            closure.append(...)
    names = list(names_in(function.__code__))
    used = version or _variables(function.__globals__, names, within=())
    return function.__code__, function.__defaults__, function.__kwdefaults__, vars(function), closure, used


def _variables(namespace: dict, names: list[str], within: tuple[ModuleType, ...]) -> dict:
    """The values of `names`, followed into the user's own modules, as for `settings.THRESHOLD`."""
    found = {name: _resolve_import(namespace[name]) for name in names if name in namespace}
    for name, value in found.items():
        if isinstance(value, ModuleType) and value not in within and not _library_version(value.__name__):
            found[name] = _variables(vars(value), names, (*within, value))
    return found


def _resolve_import(value: Any) -> Any:
    """The target of a `lazy import`, so that the digest is the same before and after its first use."""
    if not isinstance(value, _LAZY_IMPORT):
        return value
    try:
        return value.resolve()
    except ImportError:  # an optional dependency, in a branch that is not taken
        return repr(value)


def _library_version(module_name: str | None) -> _Version | None:
    """None for the user's own code."""
    name = (module_name or "").partition(".")[0]
    if name in sys.stdlib_module_names or name in _DEPENDENCIES:
        return _Version(name)
    path = getattr(sys.modules.get(name), "__file__", None)
    return _Version(name) if path and name != "__main__" and _is_installed(name, path) else None


@cache
def _is_installed(package_name: str, path: str) -> bool:
    """Whether an installer wrote the file at `path`: in site-packages, or anywhere else, as `pip --target` does."""
    file = Path(path).resolve()
    if path.startswith(_LIBRARY_DIRECTORIES) or any(map(file.is_relative_to, _LIBRARY_DIRECTORIES)):
        return True
    root = file.parent if file.name.partition(".")[0] == package_name else file.parent.parent
    entry = f"\n{file.relative_to(root).as_posix()},"
    distributions = importlib.metadata.distributions(path=[str(root)])
    return any(entry in f"\n{distribution.read_text('RECORD')}" for distribution in distributions)


def _state_parts(value: Any) -> tuple:
    """What pickle would store, less what calls have left behind."""
    excluded = {name for kind, names in _CALL_STATE.items() if isinstance(value, kind) for name in names}
    is_listed = bool(excluded)
    excluded |= _get_cached_properties(type(value))  # type: ignore[arg-type]
    if is_listed:
        state = _exclude_keys(vars(value), excluded)
        if isinstance(value, ImageReader):
            state = {name: _READER_SETUP_FLAGS.get(name, part) for name, part in state.items()}
        return type(value), state
    reducer: Any = copyreg.dispatch_table.get(type(value))
    try:
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception as error:
        raise MonaiInvError(f"cannot read the state of a {type(value).__qualname__} ({error}).") from error
    if isinstance(reduced, str):
        return getattr(value, "__module__", None), reduced
    parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
    if excluded and len(parts) > 2 and type(parts[2]) is dict:
        parts[2] = _exclude_keys(parts[2], excluded) or None  # pickle's state of an object without attributes
    return type(value), *parts


@lru_cache(maxsize=256)
def _get_cached_properties(cls: type) -> set[str]:
    return {name for base in cls.__mro__ for name, member in vars(base).items() if isinstance(member, cached_property)}


def _exclude_keys(state: dict, excluded: set[str]) -> dict:
    return {name: value for name, value in state.items() if name not in excluded}
