"""The device that the tests compute on: the CPU, or with TESTS_DEVICE=cuda a GPU, which may be the pretend one."""

import os

from tests import pretend_gpu

DEVICE = os.environ.get("TESTS_DEVICE", "cpu")
PRETENDING = pretend_gpu.FOLDER in os.environ
