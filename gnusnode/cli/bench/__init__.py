"""Measurements of real daemons over their sockets."""
