"""`make_cache`, and the replayed steps of `generate`."""
