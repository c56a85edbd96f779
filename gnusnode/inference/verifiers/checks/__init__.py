"""Parsers that read untrusted text. They run in the checker's process, never in the node's."""
