"""Find what ties a model's files to a server that polycone did not start."""

import os

from polycone.checkpoints.checkpoint import Checkpoint
from polycone.checkpoints.opening import open_checkpoint
from polycone.core.errors import InputError
from polycone.models.served.endpoint import Endpoint
from polycone.models.target import FileLink


def find_file_link(endpoint: Endpoint, checkpoint: Checkpoint) -> FileLink:
    """Return how the source that `endpoint` lists for its model relates to `checkpoint`."""
    source = endpoint.fetch_model_source() or ""
    # A relative path is relative to the server's working directory, and a remote server has its own disk.
    if endpoint.is_on_localhost and os.path.isabs(source) and os.path.exists(source):
        try:
            listed = open_checkpoint(source, base=checkpoint.base)
        except (InputError, OSError):
            return "none"
        if sorted(listed.weight_hashes.values()) != sorted(checkpoint.weight_hashes.values()):
            return "other_files"
        # A download lacks the files that it lists without fetching.
        hashes = {name: digest for name, digest in checkpoint.file_hashes.items() if name in listed.file_hashes}
        is_equal = all(
            listed.file_hashes[name] == digest or digest.startswith("git:") for name, digest in hashes.items()
        )
        return "same_files" if is_equal and hashes.keys() == listed.file_hashes.keys() else "other_files"
    return "same_name" if checkpoint.revision and source == checkpoint.name else "none"
