"""Activation caches and cache keys for the stages that run after geometry."""

from polycone.engine.capture.activations import Activations
from polycone.grading.grader import get_grader_identity
from polycone.grading.registry import open_grader
from polycone.pipeline.stage import RunContext
from polycone.prompts.bundled import load_topic_contrast
from polycone.research.geometry import capture_pairs


def fork_activations(context: RunContext) -> Activations:
    """Return a private activation cache for one stage of `context`, seeded with the geometry stage's captures.

    Rounding depends on batch composition. A resumed run therefore repeats those captures, and the captures of one
    later stage never reach another.
    """
    config, activations = context.config, context.loader.load_activations()
    if "geometry" in context.results:
        suite = config.get_paired_prompts().head(config.per_category)
        capture_pairs(activations, suite, load_topic_contrast(suite), progress=config.progress)
    return activations.branch()


def get_capture_key(context: RunContext) -> object:
    """Return the cache key of the captures that `fork_activations(context)` starts with."""
    config = context.config
    return [config.get_paired_prompts().fingerprint, config.per_category] if "geometry" in context.results else None


def get_steering_key(context: RunContext) -> object:
    """Return the cache key shared by the steering experiments of `context`."""
    config, model = context.config, context.loader.load_model()
    prompts_key = [config.get_steerable_prompts().fingerprint, config.per_category, get_capture_key(context)]
    return [model.fingerprint, get_grader_identity(open_grader()), prompts_key, config.get_steering_options()]
