"""Work out how far rounding may take each element, from runs of the reference with added noise."""
