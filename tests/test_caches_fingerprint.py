"""What makes two pipelines the same for the disk cache."""

import functools
import importlib
import re
import sys
import threading
import types

import monai
import numpy as np
import pytest
import torch

import monai_inv as mi
from monai_inv.batching.fingerprint import fingerprint
from tests.images import ramp
from tests.test_files_formats import write_series

# Each source is run with N = 1 and N = 2, and leaves its object in `f`.
SOURCES = {
    "lambda body": "f = lambda x: x + N",
    "closure": "f = (lambda n: lambda x: x + n)(N)",
    "default": "def f(x, n=N): return x + n",
    "keyword default": "def f(x, *, n=N): return x + n",
    "global": "level = N\nf = lambda x: x > level",
    "global in a comprehension": "level = N\nf = lambda xs: [x > level for x in xs]",
    "helper": "def g(x): return x + N\nf = lambda x: g(x)",
    "recursion": "def f(x): return f(x - N) if x else 0",
    "cached helper": "@functools.cache\ndef g(): return N\nf = lambda x: x + g()",
    "settings module": "s = types.ModuleType('settings')\ns.level = N\nf = lambda x: x > s.level",
    "partial": "f = functools.partial(np.clip, a_min=N)",
    "library function": "f = [0, np.sin, np.cos][N]",
    "builtin": "f = [0, torch.sin, torch.cos][N]",
    "method body": "class T(monai.transforms.Transform):\n def __call__(self, x): return super().f(x) + N\nf = T()",
    "inherited method": "class A:\n @staticmethod\n def g(): return N\nclass B(A): pass\nf = B()",
    "dataclass": "import dataclasses\n@dataclasses.dataclass\nclass A:\n n: int = 0\nf = A(N)",
    "annotated class": "class A:\n n: int = N\n m: Undefined\nf = A()",
    "frozen dataclass": "import dataclasses as d\n@d.dataclass(frozen=True, slots=True)\nclass A:\n n: int\nf = A(N)",
    "default factory": "import dataclasses as d\n@d.dataclass\nclass A:\n"
    " n: list = d.field(default_factory=lambda: [N])\nf = A",
    "named tuple": "import typing\nclass A(typing.NamedTuple):\n n: int = N\nf = A()",
    "generic class": "class A[T]:\n def g(self, x: T) -> T: return x + N\nf = A[int]()",
    "protocol": "import typing\nclass P(typing.Protocol):\n n: int\nclass A(P):\n n = N\nf = A()",
    "assigned special method": "def g(self, x): return x + N\nclass A:\n __call__ = g\nf = A()",
    "bound method": "class A:\n def g(self): return self.n\na = A()\na.n = N\nf = a.g",
    "array": "f = np.zeros(5000)\nf[2500] = N",
    "object array": "f = np.array([None, N])",
    "tensor": "f = torch.full((3, 2), N, dtype=torch.bfloat16).T",
    "affine": "f = monai.data.MetaTensor(torch.zeros(0), affine=torch.eye(4) * N)",
    "weights": "f = torch.nn.Linear(1, 1, bias=False)\nf.weight.data.fill_(N)",
    "dtype": "f = [0, torch.int8, torch.uint8][N]",
    "type of number": "f = [0, 1, 1.0][N]",
    "set": "f = {'a', 'b', N}",
    "pattern": "f = re.compile('a{N}')",
    "beside a lock": "f = [threading.Lock(), N]",
    "cycle": "f = [N]\nf.append(f)",
    "monai transform": "f = monai.transforms.Spacingd('image', (N, 1, 1))",
    "monai loader": "f = monai.transforms.LoadImaged('image', image_only=N == 1)",
    "inner compose": "f = monai.transforms.Compose([monai.transforms.Flip(N)])",
}


def build(source, n):
    modules = {"np": np} | {module.__name__: module for module in (functools, re, threading, types, monai, torch)}
    namespace = {"__name__": "user_script", **modules}
    exec(re.sub(r"\bN\b", str(n), source), namespace)
    return namespace["f"]


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_equal_when_rebuilt_and_different_when_changed(source):
    assert fingerprint(build(source, 1)) == fingerprint(build("# moved down\n\n" + source, 1))
    assert fingerprint(build(source, 1)) != fingerprint(build(source, 2))


def test_sharing_an_object_makes_no_difference():
    shared = [1]
    assert fingerprint([shared, shared]) == fingerprint([[1], [1]])


@pytest.mark.parametrize(
    "source",
    [
        "lazy import colorsys\nf = lambda: colorsys.ONE_THIRD * N",
        "lazy from colorsys import ONE_THIRD\nf = lambda: ONE_THIRD * N",
        "lazy import not_installed\nf = lambda x=0: not_installed.run() if x else N",
        "class A:\n n: int = N\n def __call__(self): return A.__annotations__\nf = A()",
        "class A:\n @functools.cached_property\n def n(self): return N\n def __call__(self): return self.n\nf = A()",
    ],
    ids=["lazy import", "lazy from", "missing lazy import", "annotations", "cached property"],
)
def test_a_call_does_not_change_the_fingerprint(source):
    function = build(source, 1)
    before = fingerprint(function)
    function()
    assert fingerprint(function) == before != fingerprint(build(source, 2))


def test_loading_and_saving_do_not_change_the_fingerprint(tmp_path):
    (tmp_path / "series").mkdir()
    write_series(tmp_path / "series", [0, 2, 4])
    loader, saver = mi.LoadImage(), mi.SaveImage(tmp_path / "output", print_log=False)
    before = fingerprint([loader, saver])
    assert loader(tmp_path / "series").shape[-1] == 3
    saver(ramp())
    assert fingerprint([loader, saver]) == before


@pytest.mark.parametrize("is_installed", [True, False])
def test_a_package_outside_site_packages_is_a_library_if_an_installer_recorded_it(is_installed, tmp_path, monkeypatch):
    (tmp_path / "windowing").mkdir()
    (tmp_path / "windowing" / "__init__.py").write_text("LEVEL = 1\ndef apply(x): return x > LEVEL")
    (tmp_path / "windowing-1.dist-info").mkdir()
    recorded_path = "windowing/__init__.py" if is_installed else "__editable__.windowing.pth"
    (tmp_path / "windowing-1.dist-info" / "RECORD").write_text(f"{recorded_path},,\n")
    monkeypatch.syspath_prepend(tmp_path)
    package = importlib.import_module("windowing")
    try:
        before = fingerprint(package.apply)
        package.LEVEL = 2
        assert (fingerprint(package.apply) == before) == is_installed
    finally:
        del sys.modules["windowing"]
