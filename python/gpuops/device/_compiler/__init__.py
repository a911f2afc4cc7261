"""Inductor's code generator for the device. `entry.py` is where a traced graph comes in."""
