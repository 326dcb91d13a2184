"""Run a command until standard input closes, then stop it and its descendants. Usage: `supervisor.py COMMAND...`.

The parent holds the other end of that pipe, and the system closes it even if the parent is killed with SIGKILL.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from select import select

import psutil

_POLL_SECONDS, _GRACE_SECONDS = 0.2, 10.0


def supervise(command: list[str]) -> int:
    """Return the exit status of `command`, after none of its processes remains."""
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(1))
    server = psutil.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    # A descendant can leave the process group, and is no longer listed once its parent has exited.
    processes = {server}
    try:
        while server.poll() is None:
            is_closed = select([sys.stdin], [], [], _POLL_SECONDS)[0]
            with suppress(psutil.Error):
                processes.update(server.children(recursive=True))
            if is_closed:
                break
        return server.returncode or 0
    finally:
        with suppress(psutil.Error):
            server.terminate()  # so that it can release the workers on other machines
            server.wait(_GRACE_SECONDS)
        with suppress(OSError):
            os.killpg(server.pid, signal.SIGKILL)
        for process in processes:
            with suppress(psutil.Error):
                process.kill()


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1:]))
