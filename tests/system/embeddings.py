"""Embeddings beside the reference library: `python -m tests.system.embeddings [FILE...]`.

It needs `pip install sentence-transformers`. Each line of the files is one more text.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer

from tests.support.daemons import Daemon

REFERENCE = "sentence-transformers/all-MiniLM-L6-v2"
LEAST_COSINE = 0.99
TEXTS = [
    *("", " ", "a", "Turn on the hall lamp.", "THE CAFÉ'S crème brûlée costs €4.50!", "İSTANBUL"),
    *(
        "Привет, мир",
        "今日は良い天気です",
        "안녕하세요",
        "مرحبا بالعالم",
        "नमस्ते दुनिया",
        "🦊 ok 👍🏽",
    ),
    *("tab\tline\r\nnull\0 soft\xadhyphen \u200b \ufffd", "def f(x):\n    return x ** 2  # <b>"),
    *("বাংলা ভাষা", "สวัสดีครับ", "שָׁלוֹם", "Tiếng Việt", "Ελληνικά", "がんばって"),
    *("https://shop.example/a?b=1&c=2", "x" * 150, "0123456789" * 5, "long text " * 400),
]


def main():
    texts = TEXTS + [line for name in sys.argv[1:] for line in Path(name).read_text().splitlines()]
    settings = {"model.name": "none", "api.embedding_model": "all-minilm"}
    with tempfile.TemporaryDirectory() as folder, Daemon(Path(folder, "home"), settings) as daemon:
        # This route cuts a long text, as the reference does.
        ours = daemon.http.post("/api/embed", json={"input": texts}).json()["embeddings"]
    cosines = np.sum(SentenceTransformer(REFERENCE).encode(texts) * ours, axis=1)
    worst = texts[cosines.argmin()]
    print(f"{len(texts)} texts. Least cosine {cosines.min():.5f}, for {worst[:60]!r}")
    return bool(cosines.min() < LEAST_COSINE)


if __name__ == "__main__":
    sys.exit(main())
