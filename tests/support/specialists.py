"""Specialists with random weights: they change every answer, and need no training."""

from gnusnode.inference.model.lora import read_lora
from gnusnode.inference.model.messages import Message
from gnusnode.teaching.specialists.card import Card, family_key, write_specialist
from gnusnode.teaching.specialists.confidence import ConfidenceCurve
from tests.inference.model.kernels.tiny import write_adapter

INSTRUCTIONS = "You take orders in a bakery. Answer politely, and always name the price."
FAMILY = family_key([Message("system", INSTRUCTIONS)], (), None)


def random_specialist(folder, model, /, name="orders", version=1, gain=2, **fields):
    """The path of a file that serves requests with `INSTRUCTIONS`. Versions differ in weights."""
    path = folder / f"{name}-{version}.gguf"
    write_adapter(path, model.path, rank=4, seed=version, gain=gain, only="ffn_down")
    weights, _ = read_lora(path)
    usual = {"model": model.fingerprint.hex(), "families": (FAMILY,)}
    usual["calibration"] = ConfidenceCurve(1.0, 0.0)
    write_specialist(path, Card(name, version, **usual | fields), weights)
    return path
