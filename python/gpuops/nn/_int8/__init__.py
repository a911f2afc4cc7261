"""`Int8Linear` and its parts."""
