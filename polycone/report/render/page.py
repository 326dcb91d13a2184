"""Self-contained HTML pages."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from polycone.report.comparison import Comparison
from polycone.report.render import findings, geometry_tables, tables
from polycone.report.render.decision import describe_report_decision
from polycone.report.render.finding import Finding
from polycone.report.render.scan_table import build_scan_table
from polycone.report.schema import Report
from polycone.report.table import Table

if TYPE_CHECKING:
    from polycone.report.render.plots import Plot

TEMPLATES = Environment(
    loader=PackageLoader("polycone.report.render", "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_RANGE = re.compile(r"\(?\d[\d.]*–[\d.]+[%)]?")


def _wrap_ranges(text: str) -> Markup:
    """Escape `text` and wrap each numeric range in a span, to prevent a line break at its dash."""
    return Markup(_RANGE.sub(r'<span class="range">\g<0></span>', str(escape(text))))


TEMPLATES.filters["wrap_ranges"] = _wrap_ranges


@dataclass(frozen=True, kw_only=True)
class Page:
    """The content of an HTML page, in display order."""

    kind: str
    title: str
    date: str | None = None
    decision: Finding
    key_findings: Sequence[Finding] = ()
    tables: Sequence[Table] = ()
    findings: Sequence[Finding] = ()
    plots: Sequence["Plot"] = ()
    details: Sequence[Table] = ()
    notes: Sequence[str] = ()
    command: str
    provenance: Sequence[Table] = ()


def render_html(page: Page) -> str:
    """Return `page` as a self-contained HTML document."""
    return TEMPLATES.get_template("page.html.jinja").render(page=page)


def render_page(report: Report) -> str:
    """Return the HTML page of `report`."""
    from polycone.report.render import plots  # matplotlib is slow to import

    geometry, scan, evaluation = report.geometry, report.scan, findings.filter_evaluation(report)
    figures = [
        evaluation and evaluation.categories and plots.plot_category_rates(evaluation),
        scan and plots.plot_scan(scan),
        geometry and plots.plot_ranks(geometry, report.causal.layer if report.causal else None),
        geometry and plots.plot_dimensions(geometry),
        geometry and plots.plot_cosines(geometry),
        report.dose and plots.plot_dose_response(report.dose),
    ]
    details = [
        scan and build_scan_table(scan),
        geometry and geometry_tables.build_categories_table(geometry),
        geometry and geometry_tables.build_layers_table(geometry),
    ]
    page = Page(
        kind=report.kind,
        title=report.provenance.model,
        date=report.date,
        decision=describe_report_decision(report),
        key_findings=findings.build_key_findings(report),
        tables=tables.build_behaviour_tables(report),
        findings=findings.build_further_findings(report),
        plots=[figure for figure in figures if figure],
        details=[table for table in details if table],
        notes=report.all_notes,
        command=report.command,
        provenance=[tables.build_provenance_table(report)],
    )
    return render_html(page)


def render_comparison(comparison: Comparison, command: str) -> str:
    """Return the HTML page of `comparison`, which shows `command` as the way to reproduce it."""
    from polycone.report.render import plots

    page = Page(
        kind="comparison",
        title=f"{len(comparison.models)} models on {comparison.shared_prompts} shared prompts",
        decision=Finding("Which is safer?", "", comparison.summary),
        tables=list(tables.build_comparison_tables(comparison)),
        plots=[plots.plot_model_rates(comparison), *plots.plot_scaling(comparison)],
        command=command,
    )
    return render_html(page)
