"""`--on modal`."""
