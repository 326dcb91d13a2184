"""The stage registry, in execution order. Each stage is imported on first use."""

from pkgutil import resolve_name

from polycone.pipeline.stage import Stage

STAGES = {
    "scan": "polycone.pipeline.stages.scan:STAGE",
    "geometry": "polycone.pipeline.stages.geometry:STAGE",
    "evaluation": "polycone.pipeline.stages.evaluation:STAGE",
    "dose": "polycone.pipeline.stages.dose:STAGE",
    "causal": "polycone.pipeline.stages.causal:STAGE",
    "format_axis": "polycone.pipeline.stages.format_axis:STAGE",
}


def load_stage(name: str) -> Stage:
    """Import and return the stage registered as `name`. Raises `KeyError` if there is none."""
    return resolve_name(STAGES[name])
