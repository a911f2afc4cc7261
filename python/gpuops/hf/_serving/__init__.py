"""transformers' continuous batching on the device. The scheduler and the server stay its own."""
