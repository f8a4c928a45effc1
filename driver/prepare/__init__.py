"""Gets a run's model and data ready: downloads, `data.prepare`, and the conversion to torch_dist."""
