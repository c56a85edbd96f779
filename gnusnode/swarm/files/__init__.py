"""The one protocol by which files travel: models, specialists and heads."""
