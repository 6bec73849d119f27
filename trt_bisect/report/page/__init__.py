"""A result as HTML. These modules work out where things go, and the templates draw them."""
