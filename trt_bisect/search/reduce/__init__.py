"""Make a reproducer as small as it can be. A pass is a function that offers candidates."""
