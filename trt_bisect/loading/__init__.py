"""Turn the user's files and objects into a checked case."""
