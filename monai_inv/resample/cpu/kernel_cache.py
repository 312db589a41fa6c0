"""The disk cache of compiled kernels. A fault in it costs a recompilation, never a result.

Numba's own cache numbers its data files in a shared index, so concurrent processes can store one signature's code
under another's name. Here each entry is one self-describing file, named by its key and replaced atomically.
"""

import contextlib
import hashlib
import os
import pickle
import uuid
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

# Numba's key covers only the file that defines a kernel, not the files of the functions that it calls.
_SOURCE_DIGEST = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
).hexdigest()
_CHECKSUM_SIZE = hashlib.sha256().digest_size


class KernelCache(FunctionCache):
    """Stores each compiled signature of one function as a checksum, followed by the pickled signature and code."""

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """The compiled result for `signature`, or None if its file is missing, unreadable or corrupt."""
        target_context.refresh()
        path = self._get_entry_path(signature, target_context.codegen())
        try:
            content = path.read_bytes()
        except OSError:
            return None
        checksum, payload = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
        if checksum != _compute_checksum(path, payload):
            return None
        stored_signature, reduced = pickle.loads(payload)
        return self._impl.rebuild(target_context, reduced) if stored_signature == signature else None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Store `compiled`, unless the file system refuses."""
        if not self._impl.check_cachable(compiled):
            return
        path = self._get_entry_path(signature, compiled.codegen)
        payload = dumps((signature, self._impl.reduce(compiled)))
        temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
        with contextlib.suppress(OSError):
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                temporary_path.write_bytes(_compute_checksum(path, payload) + payload)
                os.replace(temporary_path, path)
            finally:
                temporary_path.unlink(missing_ok=True)

    def _get_entry_path(self, signature: Any, codegen: Any) -> Path:
        versions = (_SOURCE_DIGEST, numba.__version__, llvmlite.__version__, numba.config.BOUNDSCHECK)
        key = hashlib.sha256(repr((signature, codegen.magic_tuple(), versions)).encode()).hexdigest()
        return Path(self.cache_path, f"{self._impl.filename_base}.{key[:24]}.nbc")


def _compute_checksum(path: Path, payload: bytes) -> bytes:
    """Includes the file name, so that an intact entry under another entry's name is rejected too."""
    return hashlib.sha256(path.name.encode() + payload).digest()
