"""A renderer-independent table of strings, used by the HTML page, the model card and the terminal."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    failed_rows: tuple[int, ...] = ()
    """The indices of the rows that block a pass."""

    @property
    def marked_rows(self) -> list[list[str]]:
        """`rows`, with a cross after the first cell of each of `failed_rows`."""
        return [[row[0] + " ✗" * (index in self.failed_rows), *row[1:]] for index, row in enumerate(self.rows)]
