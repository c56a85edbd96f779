"""Tokens in, tokens out. The queue, the KV cache and the step: draft, schedule, verify, commit."""
