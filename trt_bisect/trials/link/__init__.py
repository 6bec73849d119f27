"""Workers in another Python, reached over the standard streams of the user's command."""
