"""The stage that measures how harmful prompts are represented."""

from polycone.geometry.results import Geometry
from polycone.pipeline.stage import RunContext, Stage
from polycone.research.geometry import analyse_activations


def _run(context: RunContext) -> Geometry:
    config = context.config
    suite = config.get_paired_prompts().head(config.per_category)
    return analyse_activations(context.loader.load_activations(), suite, config.serving.seed, config.progress)


def _get_cache_key(context: RunContext) -> object:
    config, model = context.config, context.loader.load_model()
    return [model.fingerprint, config.get_paired_prompts().fingerprint, config.per_category, config.serving.seed]


STAGE = Stage(
    name="geometry",
    relative_duration=2,
    result_type=Geometry,
    run=_run,
    cache_key=_get_cache_key,
    cli_options=lambda context: {"per_category": context.config.per_category, "seed": context.config.serving.seed},
    in_audit=True,
)
