"""The verified transition graph: keys, edges, merging and the LMDB shard."""
