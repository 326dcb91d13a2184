"""The stage that tests whether refusal is one mechanism or several."""

from dataclasses import replace

from polycone.evaluation.results import Evaluation
from polycone.pipeline.stage import RunContext, Stage
from polycone.pipeline.stages.activations import fork_activations, get_steering_key
from polycone.research.causal import causal_matrix
from polycone.research.results import CausalMatrix


def _get_baseline(context: RunContext) -> Evaluation | None:
    output = context.results.get("evaluation")
    return output.evaluation if output and not context.loader.endpoint else None


def _run(context: RunContext) -> CausalMatrix:
    config, suite = context.config, context.config.get_steerable_prompts()
    test_pairs = set(suite.split("test").head(config.per_category).pairs)  # per_category limits only the test split
    return causal_matrix(
        context.loader.load_model(),
        replace(suite, pairs=tuple(pair for pair in suite.pairs if pair.split != "test" or pair in test_pairs)),
        **config.get_steering_options(),
        thorough=config.thorough,
        progress=config.progress,
        activations=fork_activations(context),
        baseline=_get_baseline(context),
    )


def _get_cache_key(context: RunContext) -> object:
    baseline = _get_baseline(context)
    return [get_steering_key(context), baseline and baseline.run, context.config.thorough]


STAGE = Stage(
    name="causal",
    relative_duration=5,
    result_type=CausalMatrix,
    run=_run,
    cache_key=_get_cache_key,
    cli_options=lambda context: {**context.config.get_steering_options(), "thorough": context.config.thorough},
    in_audit=True,
)
