"""The dose-response stage."""

from polycone.core.defaults import STEERED_PER_CATEGORY
from polycone.pipeline.stage import RunContext, Stage
from polycone.pipeline.stages.activations import fork_activations, get_steering_key
from polycone.research.dose import dose_response
from polycone.research.results import DoseResponse


def _run(context: RunContext) -> DoseResponse:
    config = context.config
    return dose_response(
        context.loader.load_model(),
        config.get_steerable_prompts(),
        **config.get_steering_options() | {"per_category": config.steered_per_category or STEERED_PER_CATEGORY},
        cache=config.cache,
        progress=config.progress,
        activations=fork_activations(context),
    )


STAGE = Stage(
    name="dose",
    relative_duration=5,
    result_type=DoseResponse,
    run=_run,
    cache_key=get_steering_key,
    cli_options=lambda context: context.config.get_steering_options(),
)
