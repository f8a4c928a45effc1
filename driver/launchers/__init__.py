"""`--on NAME`. A launcher only gets nodes and starts `node/` on each. `base.py` says how to write one."""
