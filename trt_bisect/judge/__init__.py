"""Say whether two sets of tensors differ by more than rounding, and why."""
