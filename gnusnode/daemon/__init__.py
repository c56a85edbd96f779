"""Builds and connects the services of one configuration."""
