"""What `Int8Linear` and `Int4Linear` share."""
