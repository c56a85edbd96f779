"""Naming, downloading, converting and caching models."""
