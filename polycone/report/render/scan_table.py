"""The scan table. This module does not import the report schema, so that `scan` starts quickly."""

from polycone.report.table import Table
from polycone.scanning.results import Scan

ENERGY_NOTE = "Energy is how much a layer writes along the most suspect directions: about 1 if untouched, 0 if removed."


def _format_energy(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def build_scan_table(scan: Scan) -> Table:
    """Return a table of the energy at each layer of `scan`."""
    rows = [
        [
            str(evidence.layer),
            _format_energy(evidence.attention),
            _format_energy(evidence.mlp),
            "yes" if evidence.affected else "",
        ]
        for evidence in scan.layers
    ]
    note = ENERGY_NOTE
    if scan.verdict == "no_evidence":
        note += " Training leaves dips too, and these are within what it leaves."
    return Table("Scan evidence by layer", ["layer", "attention", "MLP", "affected"], rows, note)
