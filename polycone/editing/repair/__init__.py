"""Restore a base's behaviour in a fine-tune by distillation, and check the result."""
