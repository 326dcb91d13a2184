"""Render results as findings, tables, plots, HTML pages and model cards."""
