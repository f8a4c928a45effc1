"""Paths, files, processes, the environment and errors. This package imports nothing else of Tandem's."""
