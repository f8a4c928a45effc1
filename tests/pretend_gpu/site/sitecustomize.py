"""Gives a process the pretend GPU as soon as it has imported torch, unless all GPUs are hidden from it."""

import importlib.machinery
import os
import sys


class AfterTorch:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "torch" or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            importlib.import_module("tests.pretend_gpu").install()

        spec.loader.exec_module = execute_and_install
        return spec


if "PRETEND_GPU" in os.environ:
    sys.meta_path.insert(0, AfterTorch)
