"""What an audit found, as data, as text and as HTML."""

import textwrap
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from monai_inv.text import Table, by, element, percent, printable


@dataclass
class Finding:
    """What one step did to the image under `key`. None stands for what does not apply or could not be measured.

    Attributes:
        step: its position in the pipeline and its name, as in "2 Spacingd" or, inside a container, "3.0 Flipd".
        key: None for an image that is not in a dictionary.
        error_voxels: how far from home the inverse leaves a voxel, in voxels of the step's input (95th percentile).
        lost: the share of the scan that went out of view at this step.
        dice: for a label, the Dice of each class after this step and its inverse alone.
        faults: what makes the pipeline wrong. `notes` are worth knowing, but do not.
    """

    step: str
    key: Hashable
    shape: tuple[int, ...] = ()
    moves: bool = False
    inverts: bool | None = None
    affine_agrees: bool | None = None
    error_voxels: float | None = None
    error_mm: float | None = None
    lost: float | None = None
    dice: dict[int, float] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def subject(self) -> str:
        return f"step {self.step}" + ("" if self.key is None else f", key {self.key!r}")


class Report:
    """The result of `check`.

    Attributes:
        findings: one for each step and image, in order.
        in_view: for each key, the share of its scan that the end of the pipeline still shows.
        dice: for each label key, the Dice of each class after the whole pipeline and its inverse.
    """

    def __init__(
        self, findings: Sequence[Finding], in_view: Mapping[Hashable, float], dice: Mapping[Hashable, dict[int, float]]
    ) -> None:
        self.findings, self.in_view, self.dice = tuple(findings), dict(in_view), dict(dice)

    @property
    def faults(self) -> list[str]:
        return [f"{finding.subject}: {fault}" for finding in self.findings for fault in finding.faults]

    @property
    def ok(self) -> bool:
        """Whether no step has a fault."""
        return not self.faults

    def __bool__(self) -> bool:
        return self.ok  # so that `assert check(...)` cannot pass by accident

    def __repr__(self) -> str:
        lines = [textwrap.fill(printable(line), 110, subsequent_indent="    ") for line in self._summary()]
        return "\n".join([self._table().text(), "", *lines])

    def _repr_html_(self) -> str:
        return self._table().html() + "".join(element("p", line) for line in self._summary())

    def _table(self) -> Table:
        header = ("step", "key", "shape", "inverts", "affine", "error, voxels", "mm", "lost", "lowest Dice", "result")
        keys_of_row: dict[tuple[str, ...], list[str]] = {}
        for finding in self.findings:  # keys that fared alike share a row
            keys_of_row.setdefault(_cells(finding), []).append("" if finding.key is None else str(finding.key))
        rows = [header, *((step, ", ".join(keys), *rest) for (step, *rest), keys in keys_of_row.items())]
        header, *rows = zip(*(column for column in zip(*rows) if any(column[1:]) or column[0] == "step"))
        return Table(header, rows)

    def _summary(self) -> list[str]:
        def of(key: Hashable) -> str:
            return "the image" if key is None else repr(key)

        lines = []
        if self.in_view:
            shares = ", ".join(f"{percent(share)} of {of(key)}" for key, share in self.in_view.items())
            lines.append(f"Still in view: {shares}.")
        for key, dice in self.dice.items():
            scores = ", ".join(f"{label}: {score:.3f}" for label, score in dice.items())
            lines.append(f"Dice of {of(key)} after the round trip, by class: {scores}.")
        lines += [f"Note on {finding.subject}: {note}" for finding in self.findings for note in finding.notes]
        lines += [f"FAULT in {fault}" for fault in self.faults]
        count = len(self.faults)
        return [*lines, f"{count} fault{'s' * (count > 1)} found." if count else "No faults found."]


def _cells(finding: Finding) -> tuple[str, ...]:
    result = "FAULT" if finding.faults else "see note" if finding.notes else "ok"
    if not finding.moves:
        return finding.step, by(finding.shape), *[""] * 6, result
    return (
        finding.step,
        by(finding.shape),
        {True: "yes", False: "NO", None: "?"}[finding.inverts],
        {True: "agrees", False: "WRONG", None: "?"}[finding.affine_agrees],
        *("?" if error is None else f"{error:.2f}" for error in (finding.error_voxels, finding.error_mm)),
        "?" if finding.lost is None else percent(finding.lost),
        f"{min(finding.dice.values()):.3f}" if finding.dice else "",
        result,
    )
