"""Kills and freezes the processes of runs at random, and compares the results with unbroken runs."""
