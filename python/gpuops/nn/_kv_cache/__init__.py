"""`KVCache` and its parts."""
