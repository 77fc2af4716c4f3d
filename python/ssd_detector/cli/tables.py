"""Results as aligned text."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len

Cell = str | int | float | None


def print_table(header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Print names to the left and figures to the right. Nothing wraps or is read as markup."""
    lines = [list(header), *([_text(cell) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        print("  ".join([line[0] + gaps[0], *(gap + cell for gap, cell in zip(gaps[1:], line[1:], strict=True))]))


def _text(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell
    return "-" if cell is None else f"{cell:.3f}" if isinstance(cell, float) else f"{cell:,}"
