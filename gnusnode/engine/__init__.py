"""The queue, and the step: draft, schedule, verify, commit."""
