"""Operator commands, served at POST /gnus/v1/NAME."""
