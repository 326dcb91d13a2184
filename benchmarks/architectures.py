"""Count the causal model types in transformers on which polycone matches stock behaviour, with tiny random models."""

import sys
import tempfile
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import polycone
from polycone.core.errors import summarize_error
from polycone.engine.capabilities import get_tree_windows
from tests.support import any_architecture as check

warnings.simplefilter("ignore")
transformers.logging.set_verbosity(transformers.logging.CRITICAL)
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)


def run_check(predicate):
    try:
        return "right" if predicate() else "DIFFERS"
    except Exception as error:
        return f"error: {summarize_error(error)[-90:]}"


def check_model_type(model_type, temp_directory):
    model_directory = Path(temp_directory, "model")
    try:
        network = check.make_any_model(model_directory, model_type)
        check.generate_reference(network, list(range(7, 17)))
    except Exception as error:
        return {"stock": f"error: {summarize_error(error)[:90]}"}
    results = {
        "stock": "right",
        "scan": run_check(partial(check.scan_verdicts_are_correct, model_directory, Path(temp_directory, "edited"))),
    }
    try:
        model = polycone.load_model(model_directory, device="cpu")
    except polycone.InputError as error:
        return results | {"eval": f"error: {summarize_error(error)}"}
    results["eval"] = run_check(partial(check.generation_matches_reference, model, network))
    results["geometry"] = run_check(partial(check.capture_matches_reference, model, network))
    return results | ({"tree": "right"} if get_tree_windows(model, [[0] * 20]) else {})


model_types = sys.argv[1:] or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
pass_counts = defaultdict(int)
for model_type in model_types:
    with tempfile.TemporaryDirectory() as temp_directory:
        for capability, result in check_model_type(model_type, temp_directory).items():
            pass_counts[capability] += result == "right"
            if result != "right":
                print(model_type, capability, result, flush=True)
print(
    f"transformers {transformers.__version__}: stock generate runs {pass_counts['stock']} of {len(model_types)} types"
)
for capability in ("eval", "geometry", "scan", "tree"):
    print(f"{capability}: {pass_counts[capability]}, {pass_counts[capability] / max(1, pass_counts['stock']):.1%}")
