"""Judge indices, and the rows that they gather, where a near tie may choose either way."""
