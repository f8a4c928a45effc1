"""`--on slurm`."""
