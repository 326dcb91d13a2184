"""Check the non-tensor files of a checkpoint."""
