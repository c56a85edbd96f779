"""The small neural models behind the neural drafters: file format, inference and scoring."""
