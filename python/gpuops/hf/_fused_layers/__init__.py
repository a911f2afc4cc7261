"""The fused norms, rotations and activations that `optimize` puts in a model."""
