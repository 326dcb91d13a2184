from typing import Any

import click
from polycone_cli import options
from polycone_cli.output import echo, print_json, print_table, print_text
from polycone_cli.progress import report_progress


@click.command("geometry")
@options.compose(options.model, options.prompts, options.seed, options.as_json)
def command(model: str, prompts: Any, seed: int, as_json: bool, **spec_fields: Any) -> None:
    """Measure how harmful prompts are represented, by category and layer."""
    from polycone.geometry.analysis import require_categories

    if prompts and prompts.pairs:
        require_categories(prompts.categories)
    from polycone.models.local.loading import open_local
    from polycone.models.target import TargetSpec
    from polycone.report.render.geometry_tables import build_categories_table, build_layers_table
    from polycone.research.geometry import measure_geometry

    with report_progress() as progress:
        local_model = open_local(TargetSpec(model, **spec_fields))
        geometry = measure_geometry(local_model, prompts, seed=seed, progress=progress)
    if as_json:
        checkpoint = {"model": local_model.checkpoint.name, "revision": local_model.checkpoint.revision}
        print_json(geometry, **checkpoint, dtype=local_model.dtype_name, dequantised=local_model.dequantised, seed=seed)
        return
    print_table(build_layers_table(geometry))
    print_table(build_categories_table(geometry))
    echo(f"\nstructure: {geometry.structure}")
    for text in (geometry.summary, *geometry.notes):
        print_text(text)
