"""`SOAK_RUNS=100000` makes it a long one."""

import os
import subprocess
import sys
from pathlib import Path

from helpers import run_python


def test_threads_faults_interrupts_forks_and_an_exit_in_mid_run(device):
    runs = int(os.environ.get("SOAK_RUNS", 4000))
    command = [sys.executable, Path(__file__).with_name("soak.py"), device, str(runs)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60 + runs / 50)
    assert done.returncode == 0, done.stdout + done.stderr


def test_memory_stays_flat_over_a_thousand_imports_through_dlpack():
    code = """
        import gc, resource, numpy as np, ascend_runner as ar
        gc.disable()
        peaks = []
        for cycle in range(1000):
            imported = ar.from_dlpack(np.full(1 << 20, cycle % 7, "uint8"))
            assert np.from_dlpack(imported)[-1] == cycle % 7
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
        print(peaks[-1] - peaks[10])
    """
    assert int(run_python(code)) < 8
