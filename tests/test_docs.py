"""Each page's Python runs from top to bottom, in an empty folder."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = {page.name: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if SNIPPET.search(text)])
def test_snippets_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for snippet in SNIPPET.finditer(PAGES[name]):
        lines_before = PAGES[name].count("\n", 0, snippet.start(1))
        exec(compile("\n" * lines_before + snippet[1], name, "exec"), namespace)
    assert set(namespace) - {"__name__", "__builtins__"}
