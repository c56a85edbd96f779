"""JSON Schemas as clients write them, read once for both the grammar and the verifiers."""


class SchemaError(ValueError):
    """A schema that cannot be used. The message goes on from the schema's name: "has no ..."."""
