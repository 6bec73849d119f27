"""Find mistakes in the code that feeds an engine and reads its outputs."""
