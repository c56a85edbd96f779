"""Teaching: from examples and corrections to a specialist, and from answers to a head."""
