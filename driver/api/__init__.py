"""Runs, sweeps and previews as Python objects. Scripts, notebooks and the `tandem` command all use them."""
