"""Growing a draft tree from the drafters' guesses."""
