"""Create the loader of each side of a diff."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from polycone.models.target import HasCheckpoint, Target, TargetSpec
from polycone.models.vllm.launcher import VllmLauncher
from polycone.pipeline.loader import ModelLoader
from polycone.report.diff import ROLES
from polycone.workflows.diff.plan import DiffPlan


def create_loaders(plan: DiffPlan, launcher: VllmLauncher | None) -> dict[str, ModelLoader]:
    """Return a loader for each unsaved side of `plan`, which uses `launcher` if given.

    Raises:
        InputError: A checkpoint cannot be opened. This is found before any model runs.
    """
    loaders = {role: _create_loader(plan, role, launcher) for role in plan.servings}
    if len(loaders) == len(ROLES):
        loaders["candidate"].use_fallback_tokenizer(loaders["base"])
    return loaders


def _create_loader(plan: DiffPlan, role: str, launcher: VllmLauncher | None) -> ModelLoader:
    side, options = plan.sides[role], plan.options
    spec = replace(options.target_spec, model=side)
    if role == "candidate":
        spec = replace(spec, revision=options.revision, base=options.adapter_base)
    if not isinstance(side, HasCheckpoint) and isinstance(side, Target):
        if role not in plan.served_files:
            return ModelLoader(TargetSpec(None), endpoint=side)
        loader = ModelLoader(replace(spec, model=plan.served_files[role]), endpoint=side)
    else:
        loader = ModelLoader(spec, launcher=launcher)
    loader.open_checkpoint()
    return loader


@contextmanager
def open_launcher(plans: Sequence[DiffPlan]) -> Iterator[VllmLauncher | None]:
    """Yield a launcher that knows every model of `plans`, so that adapters share a server, or None without vLLM."""
    if plans[0].options.engine != "vllm":
        yield None
        return
    with closing(VllmLauncher(plans[0].options.target_spec)) as launcher:
        for plan in plans:
            for role, loader in create_loaders(plan, launcher).items():
                if isinstance(plan.sides[role], str | os.PathLike):
                    loader.open_target()
        yield launcher
