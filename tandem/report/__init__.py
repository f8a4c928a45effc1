"""Builds `report.html`, a self-contained page for one run or several."""
