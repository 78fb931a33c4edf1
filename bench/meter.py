"""``meter.py TIMEOUT COMMAND...``: run a command, and print its time and peak memory as JSON.

Linux charges a child with the peak memory of the process that started it, so this small
process stands between the harness and whatever is measured.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import time


def main() -> None:
    timeout, *argv = sys.argv[1:]
    start = time.perf_counter()
    with subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        process_group=0,
    ) as child:
        try:
            stdout, stderr = child.communicate(timeout=float(timeout))
        except subprocess.TimeoutExpired:
            stdout = stderr = ""
        finally:
            code = child.poll()
            if code is None:
                os.killpg(child.pid, signal.SIGKILL)
    unit = 1 if sys.platform == "darwin" else 1024
    report = {
        "code": code,
        "wall_seconds": time.perf_counter() - start,
        "peak_bytes": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit,
        "stdout": stdout,
        "stderr": stderr,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
