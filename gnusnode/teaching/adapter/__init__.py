"""Teach the model one job from examples: train a LoRA adapter, test it, and package it."""
