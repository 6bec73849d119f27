"""Run one model on one runtime. All version differences live here."""
