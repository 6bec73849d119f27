"""The rewrites, by family of ops. `library.py` lists these modules."""
