"""Run configuration, model loading, and the stage runner."""
