"""Teaching an output head: `features` makes one pass over an example, and `fit` does the rest."""
