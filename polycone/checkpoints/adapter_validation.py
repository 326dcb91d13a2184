"""Reject a saved adapter that cannot reload as it was trained, from its config and tensor names alone."""

from polycone.checkpoints.checkpoint import Checkpoint
from polycone.core.errors import InputError

PEFT_PREFIX = "base_model.model."
# These subtract the initial adapter from the base weights, and the checkpoint does not store what was subtracted.
_IRREPRODUCIBLE_INITIALIZERS = {
    "pissa_niter": "a randomized SVD",
    "corda": "calibration data",
    "astra": "calibration data",
    "lora_ga": "gradients on training data",
}


def validate_adapter(adapter: Checkpoint) -> None:
    """Validate an adapter before its base is downloaded or loaded.

    Args:
        adapter: A checkpoint whose packaging is "adapter".

    Raises:
        InputError: Its tensor names include a wrapper's prefix, or its `init_lora_weights` is not reproducible.
    """
    causes = []
    if any(f"{PEFT_PREFIX}base_model." in name.replace("_orig_mod.", "") for name in adapter.tensors):
        causes.append(f"{PEFT_PREFIX} twice, because get_peft_model was applied to a PeftModel (wrap the model once)")
    if any("_orig_mod." in name for name in adapter.tensors):
        causes.append("_orig_mod., because it was saved from a torch.compile wrapper (save the uncompiled model)")
    if causes:
        raise InputError(
            f"the tensor names of the adapter {adapter.name} contain {' and '.join(causes)}; "
            "save it again, or remove the extra prefix from the names"
        )
    initializer = str(adapter.config.get("init_lora_weights"))
    for prefix, dependency in _IRREPRODUCIBLE_INITIALIZERS.items():
        if initializer.lower().startswith(prefix):
            raise InputError(
                f"the adapter {adapter.name} has init_lora_weights={initializer!r}, which changes the base weights "
                f"using {dependency}, so it does not reload as it was trained; in the training process, convert it "
                "with save_pretrained(path_initial_model_for_weight_conversion=...), or save merge_and_unload()"
            )
