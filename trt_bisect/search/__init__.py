"""The steps that `pipeline.py` runs, and what they share."""
