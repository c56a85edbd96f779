"""Fragments from peers, and the edges merged from them."""
