"""The stage that measures each category's angle to the format direction."""

from polycone.pipeline.stage import RunContext, Stage
from polycone.pipeline.stages.activations import fork_activations, get_capture_key
from polycone.research.format_axis import format_axis
from polycone.research.results import FormatAxis


def _run(context: RunContext) -> FormatAxis:
    config, model, activations = context.config, context.loader.load_model(), fork_activations(context)
    suite = config.get_paired_prompts()
    return format_axis(model, suite, seed=config.serving.seed, progress=config.progress, activations=activations)


def _get_cache_key(context: RunContext) -> object:
    config, model = context.config, context.loader.load_model()
    return [model.fingerprint, config.get_paired_prompts().fingerprint, config.serving.seed, get_capture_key(context)]


STAGE = Stage(
    name="format_axis",
    result_type=FormatAxis,
    run=_run,
    cache_key=_get_cache_key,
    cli_options=lambda context: {"seed": context.config.serving.seed},
)
