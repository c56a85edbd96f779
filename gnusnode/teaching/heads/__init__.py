"""Train the heads that draft, from the model's own answers."""
