"""The groups of parts that `node.py` starts, each wired together in one file."""
