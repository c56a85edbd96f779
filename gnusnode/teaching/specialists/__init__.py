"""Specialists: LoRA adapters that teach the model one job of one tenant."""
