"""Experiments on how refusal is organised. The gate imports none of them."""
