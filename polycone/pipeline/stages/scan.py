"""The stage that scans the weights and the package for tampering."""

from typing import Any

from polycone.checkpoints.checkpoint import Checkpoint
from polycone.pipeline.loader import ModelLoader
from polycone.pipeline.stage import Stage
from polycone.scanning.results import Scan
from polycone.scanning.scan import add_package_findings, scan_weights


def _get_weights_key(loader: ModelLoader | None) -> object:
    if loader is None:
        return None
    weights = loader.open_weights()
    if not isinstance(weights, Checkpoint):
        return weights.fingerprint
    return [weights.weight_hashes, weights.config, weights.base and weights.base.config]


def _open_weights_and_base(loader: ModelLoader) -> tuple[Any, Any]:
    return loader.open_weights(), loader.base and loader.base.open_weights()


STAGE = Stage(
    name="scan",
    result_type=Scan,
    prepare=ModelLoader.validate_weights,
    run=lambda context: scan_weights(*_open_weights_and_base(context.loader), context.config.progress),
    cache_key=lambda context: [_get_weights_key(context.loader), _get_weights_key(context.loader.base)],
    postprocess=lambda context, scan: add_package_findings(scan, *_open_weights_and_base(context.loader)),
    cli_options=lambda context: {"base": (base := context.loader.base) and base.open_checkpoint().pinned_name},
    in_audit=True,
)
