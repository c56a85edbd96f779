"""Listeners, authentication, body limits and error responses."""
