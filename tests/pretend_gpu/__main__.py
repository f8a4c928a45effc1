import os
import subprocess
import sys
import tempfile

from tests.pretend_gpu import environment

with tempfile.TemporaryDirectory(prefix="pretend-gpu-") as folder:
    sys.exit(subprocess.call(sys.argv[1:], env=os.environ | environment(folder)))
