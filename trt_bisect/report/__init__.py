"""Show a result: text, HTML, JSON and the saved folder."""
