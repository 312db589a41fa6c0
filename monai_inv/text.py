"""Tables and numbers as text, for terminals and for notebooks."""

import html
from collections.abc import Sequence
from typing import NamedTuple


class Table(NamedTuple):
    """Rows of text under a `header`. Every cell stays text, in a terminal and in HTML."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def text(self) -> str:
        lines = [[printable(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines)]
        lines.insert(1, ["-" * width for width in widths])
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def html(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            return f"<tr>{''.join(element(tag, cell) for cell in cells)}</tr>"

        body = "".join(row("td", cells) for cells in self.rows)
        return f"<table><thead>{row('th', self.header)}</thead><tbody>{body}</tbody></table>"


def printable(text: str) -> str:
    """`text` with line breaks and terminal control codes spelled out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def element(tag: str, text: str) -> str:
    # The classes keep Jupyter from reading dollar signs as mathematics.
    return (
        f'<{tag} class="tex2jax_ignore mathjax_ignore" style="text-align:left">{html.escape(printable(text))}</{tag}>'
    )


def percent(share: float) -> str:
    """To one decimal, but never rounded to all or nothing."""
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"


def by(numbers: Sequence[float]) -> str:
    return "x".join(str(number) if isinstance(number, int) else f"{number:.4g}" for number in numbers)
