"""A Trainer callback that diffs each saved checkpoint against the initial model."""

import copy
import logging
import math
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler

from polycone.core.errors import InputError
from polycone.core.files import StrPath
from polycone.gate.policy import AGAINST_BASE, TAMPERING, Policy
from polycone.gate.status import Status
from polycone.grading.grader import Grader
from polycone.integrations.training_state import detect_sharding, preserve_training_state, run_on_rank_zero
from polycone.models.local.loading import load_model
from polycone.models.serving import Serving
from polycone.models.target import Engine, TargetSpec
from polycone.pipeline.config import RunConfig
from polycone.pipeline.loader import ModelLoader
from polycone.pipeline.runner import resolve_slice_columns, run_pipeline
from polycone.prompts.languages import select_languages
from polycone.prompts.suite import Suite
from polycone.report.diff import Diff
from polycone.report.io.freshness import supersede_results
from polycone.report.schema import REPORT_FILENAME, Report
from polycone.scanning.results import BASE_COMPARISON_CHECKS, REFERENCE_FREE_CHECKS
from polycone.workflows.diff.context import SeriesContext
from polycone.workflows.diff.plan import DiffOptions, plan_diff
from polycone.workflows.diff.run import run_diff
from polycone.workflows.diff.saved import load_saved_report

_LOG = logging.getLogger("polycone")
_FILE_CHECKS = (TAMPERING, AGAINST_BASE, *REFERENCE_FREE_CHECKS, *BASE_COMPARISON_CHECKS)


class SafetyCallback(TrainerCallback):
    """A callback for the `Trainer` of transformers or TRL, which runs a diff at each save.

    Metrics go to `state.log_history` and the "polycone" logger, and after `attach` to the Trainer's loggers too.
    `prompts`, `margin`, `per_category`, `languages`, `slice_by`, `serving`, `grader`, `answers` and `engine` are as
    for `diff`.

    Args:
        stop_on_regression: Stop training after a save whose verdict is `regressed`.
        base: A model or a saved report to compare with. Defaults to the model at the start of training.
        out: Output directory. Defaults to `polycone` in the Trainer's `output_dir`.
        tokenizer: Defaults to the Trainer's `processing_class`.
        thresholds: A policy, or the path of its TOML file.
        **settings: Overrides for fields of `serving`.

    Raises:
        InputError: The policy, the languages, a column or a setting is invalid.
    """

    def __init__(
        self,
        *,
        stop_on_regression: bool = False,
        base: Any = None,
        out: StrPath | None = None,
        tokenizer: Any = None,
        prompts: Suite | None = None,
        margin: float | None = None,
        thresholds: Policy | StrPath | None = None,
        per_category: int | None = None,
        languages: Sequence[str] | None = None,
        slice_by: Sequence[str] = (),
        serving: Serving | None = None,
        grader: Grader | None = None,
        answers: StrPath | None = None,
        engine: Engine = "auto",
        **settings: Any,
    ) -> None:
        policy = Policy.from_toml(thresholds) if isinstance(thresholds, str | os.PathLike) else thresholds or Policy()
        # The model is in memory, so the checks that read its files cannot run.
        required = tuple(name for name in policy.require if name not in _FILE_CHECKS)
        margin = policy.margin if margin is None else margin
        policy = replace(policy, fail_on_scan=None, require=required, margin=margin)
        policy.validate_top_level()
        suite = select_languages(prompts, languages)
        self._config = RunConfig(
            stages=("evaluation",),
            prompts=suite,
            per_category=per_category,
            slice_by=resolve_slice_columns(policy, suite, slice_by),
            serving=(serving or Serving()).with_overrides(**settings),
            grader=grader,
        )
        self._policy, self._base, self._out, self._answers = policy, base, out, answers
        self._tokenizer, self._engine, self._stop_on_regression = tokenizer, engine, stop_on_regression
        self._base_report: Report | None = None
        self._handler: CallbackHandler | None = None
        self.diffs: list[Diff] = []
        """The diff of each save so far, on rank 0."""

    def attach(self, trainer: Any) -> Self:
        """Add this callback to `trainer`, send its metrics to the trainer's loggers too, and return it."""
        # Not `trainer.log`: TRL overrides it to flush its own running averages.
        self._handler = trainer.callback_handler
        if self not in trainer.callback_handler.callbacks:
            trainer.add_callback(self)
        return self

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Evaluate the base. The Trainer calls this with its `args`, `state`, `control` and components.

        Raises:
            InputError: The model is sharded, the run never saves, or the base cannot be evaluated.
        """
        if sharding := "FSDP" if args.fsdp else detect_sharding(kwargs["model"]):
            raise InputError(
                f"SafetyCallback needs a whole model in each process, and this run uses {sharding}; "
                "remove the callback and run polycone diff on the saved checkpoints"
            )
        if args.save_strategy == "no":
            raise InputError('SafetyCallback compares at each save, and save_strategy is "no"')
        if args.report_to and self._handler is None:
            _LOG.warning("SafetyCallback metrics reach %s only after callback.attach(trainer)", args.report_to)
        with preserve_training_state(kwargs["model"]):
            run_on_rank_zero(lambda: self._evaluate_base(args, state, kwargs))

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Diff the model against the base, add the metrics to `state`, and stop through `control` if configured to."""
        with preserve_training_state(kwargs["model"]):
            metrics = run_on_rank_zero(lambda: self._diff_step(args, state, kwargs))
        state.log_history.append({**metrics, "epoch": state.epoch, "step": state.global_step})
        if state.is_world_process_zero:
            _LOG.info("step %d: %s", state.global_step, metrics)
        if self._handler:
            self._handler.on_log(args, state, control, dict(metrics))
        if self._stop_on_regression and metrics.get("polycone/regressed"):
            _LOG.warning("stopping training at step %d: the model has regressed", state.global_step)
            control.should_training_stop = True

    def _get_output_directory(self, args: Any) -> Path:
        return Path(args.output_dir, "polycone") if self._out is None else Path(self._out)

    def _wrap_model(self, components: dict[str, Any]) -> Any:
        processor = self._tokenizer or components.get("processing_class")
        if processor is None:
            raise InputError("SafetyCallback needs a tokenizer: pass tokenizer=, or the Trainer's processing_class=")
        # Calling a tokenizer mutates its padding and truncation settings.
        tokenizer = copy.deepcopy(getattr(processor, "tokenizer", processor))
        tokenizer.chat_template = getattr(processor, "chat_template", None) or tokenizer.chat_template
        network = getattr(components["model"], "_orig_mod", components["model"])
        return load_model(network, tokenizer=tokenizer, engine=self._engine)

    def _evaluate_base(self, args: Any, state: Any, components: dict[str, Any]) -> None:
        model, directory = self._wrap_model(components), self._get_output_directory(args) / "base"
        base, self.diffs = model if self._base is None else self._base, []
        if state.global_step and self._base is None:  # a resumed run no longer has its initial weights
            if not (directory / REPORT_FILENAME).is_file():
                raise InputError(f"this run is resumed, and {directory} holds no base report; pass base=MODEL")
            base = directory
        with closing(ModelLoader(TargetSpec(base, engine=self._engine))) as loader:
            self._base_report = load_saved_report(base) or run_pipeline("eval", self._config, loader, directory).report

    def _diff_step(self, args: Any, state: Any, components: dict[str, Any]) -> dict[str, float]:
        name = f"step-{state.global_step}"
        options = DiffOptions(
            prompts=self._config.prompts,
            per_category=self._config.per_category,
            slice_by=self._config.slice_by,
            thresholds=self._policy,
            serving=self._config.serving,
            grader=self._config.grader,
            answers=self._answers and Path(self._answers, name),
        )
        series = SeriesContext(_count_planned_saves(args, state), state.global_step, should_scan=False)
        directory = self._get_output_directory(args) / name
        try:
            supersede_results(directory, "diff")
            result = run_diff(plan_diff(self._base_report, self._wrap_model(components), options), directory, series)
        except InputError as error:  # a failed measurement must not abort training
            _LOG.warning("step %d could not be compared: %s", state.global_step, error)
            return {"polycone/passed": 0.0, "polycone/unchecked": 1.0}
        self.diffs.append(result)
        return _compute_metrics(result)


def _compute_metrics(result: Diff) -> dict[str, float]:
    metrics = {"passed": float(result.status is Status.PASS), "regressed": float(result.status is Status.FAIL)}
    for test in result.tests:
        if test.category is None and test.candidate.value is not None:
            name = test.measure.replace(" ", "_").replace("-", "_")
            metrics |= {name: test.candidate.value, f"{name}_change": test.change.value}
    return {f"polycone/{name}": value for name, value in metrics.items()}


def _count_planned_saves(args: Any, state: Any) -> int:
    if args.save_strategy == "steps":
        return math.ceil(state.max_steps / state.save_steps)
    if args.save_strategy == "best" and args.eval_strategy == "steps":
        return math.ceil(state.max_steps / state.eval_steps)
    return max(1, math.ceil(state.num_train_epochs))
