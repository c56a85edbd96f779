"""Specialists with random weights: they change every answer, and need no training."""

import numpy as np

from gnusnode.inference.model.lora import read_lora
from gnusnode.inference.model.messages import Message
from gnusnode.inference.output_head.arithmetic import LinearMap, QuantisedMatrix
from gnusnode.inference.output_head.fields import NO_TOOL, TOOL, AnswerField, FieldModel
from gnusnode.inference.output_head.head import ExampleVectors, HeadVariant, OutputHead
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


def idle_head():
    """The bytes of an output head that needs the sentence encoder, and changes no answer."""
    no_tool = {TOOL: AnswerField((NO_TOOL,), None, {})}
    fields = FieldModel(no_tool, {}, LinearMap({}, np.zeros(1)), None, None, np.zeros(0))
    vectors = ExampleVectors(QuantisedMatrix.of(np.ones((384, 1))), 0.0, 1.0)
    return OutputHead(HeadVariant(("sentence",)), fields, None, 1.0, vectors, {}).to_bytes()
