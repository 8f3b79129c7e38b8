"""Run a command, and print its wall time in seconds and its peak memory in bytes.

A child's peak resident size starts at its parent's, so the parent must be this small.
"""

import resource
import subprocess
import sys
import time

if __name__ == "__main__":
    started = time.perf_counter()
    status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
    seconds, unit = time.perf_counter() - started, 1 if sys.platform == "darwin" else 1024
    print(seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit)
    sys.exit(status)
