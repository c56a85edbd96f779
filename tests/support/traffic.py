"""What the stress tests share: a key, and prompts that keep a node learning."""

import secrets

WORDS = "red green blue black white north south east west river stone cloud apple horse".split()  # noqa: SIM905


def new_key(folder):
    (path := folder / "swarm.key").write_text(secrets.token_hex(32))
    return path


def prompt(random):
    """Easy to draft, so that the policy has something to gain, and hardly ever the same."""
    words = (f"{word} {random.randrange(100)}" for word in random.sample(WORDS, 4))
    return f"Repeat this: {' '.join(words)}"
