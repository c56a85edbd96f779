"""Requests with their right answers: reading them, judging answers, and measuring accuracy."""
