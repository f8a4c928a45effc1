"""Slurm, Modal and Lepton. Each only gets nodes, and starts `node.py` on every one."""
