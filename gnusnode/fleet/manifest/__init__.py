"""The manifest: the settings, model and specialists that the operator signs for the fleet."""
