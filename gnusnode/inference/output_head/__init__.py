"""A specialist's output head, as it is served: a `guide` steers one answer by the `head`."""
