"""The figure that the plots return. Importing this module imports Matplotlib."""

import io
from typing import TYPE_CHECKING

from monai_inv.errors import import_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure
else:
    Figure = import_extra("matplotlib.figure", "plot").Figure


class Picture(Figure):
    """A figure that pyplot does not hold: it needs no display and no closing, and a notebook shows it only once."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()

    def show(self, warn: bool = True) -> None:
        """Hand the figure to pyplot, which opens a window or draws it in the notebook."""
        pyplot = import_extra("matplotlib.pyplot", "plot")
        if self.canvas.manager is None or not pyplot.fignum_exists(self.canvas.manager.num):
            pyplot.figure(FigureClass=lambda **_: self)
        pyplot.show()
