"""One vLLM process, on loopback and behind a random key."""

import logging
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import httpx2

from polycone.core.errors import MeasurementError
from polycone.core.text import redact_secrets

STARTUP_TIMEOUT_SECONDS = 3600.0  # a large model on a network disk loads for many minutes
_POLL_SECONDS, _REQUEST_TIMEOUT_SECONDS = 0.2, 5.0
_LOG_TAIL_BYTES, _LOG_TAIL_LINES, _MAX_LINE_LENGTH = 2**20, 15, 400
_EXCEPTION_LINE = re.compile(r"\b[\w.]*(?:Error|Exception): \S.*")


class VllmServer:
    """Starts `command`, a `vllm serve` command line without an address, in `environment`."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self.url, self.api_key = f"http://127.0.0.1:{port}", secrets.token_urlsafe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # -P keeps this package's module names from shadowing the standard library's.
        supervisor = [sys.executable, "-P", str(Path(__file__).with_name("supervisor.py"))]
        self._process = subprocess.Popen(
            [*supervisor, *command, "--host", "127.0.0.1", "--port", str(port)],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env={**environment, "VLLM_API_KEY": self.api_key},  # other users can read a command line
            start_new_session=True,  # so that it outlives a signal to our process group, and can clean up
        )

    @property
    def is_running(self) -> bool:
        """Whether the process has not exited."""
        return self._process.poll() is None

    def wait_until_ready(self, model_names: Collection[str]) -> None:
        """Return once the server lists all of `model_names`. Raises MeasurementError if it exits or times out."""
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while self.is_running and time.monotonic() < deadline:
            with suppress(httpx2.HTTPError, ValueError, LookupError, TypeError):
                listed_names = {card["id"] for card in self._get("/v1/models").json()["data"]}
                break
            time.sleep(_POLL_SECONDS)
        else:
            cause = "did not start within an hour" if self.is_running else "exited before it was ready"
            raise MeasurementError(f"vLLM {cause}", detail=self.show_log())
        if missing := set(model_names) - listed_names:
            raise MeasurementError(f"vLLM started without the model {min(missing)}", detail=self.show_log())

    def fetch_version(self) -> str:
        """Return the version that the server reports, or "unknown"."""
        with suppress(httpx2.HTTPError, ValueError, LookupError, TypeError):
            return str(self._get("/version").json()["version"])[:40]
        return "unknown"

    def _get(self, path: str) -> httpx2.Response:
        headers = {"Authorization": f"Bearer {self.api_key}"}
        return httpx2.get(
            self.url + path, headers=headers, timeout=_REQUEST_TIMEOUT_SECONDS, trust_env=False, verify=False
        )

    def show_log(self) -> str | None:
        """Log the end of the server's output. Return its first exception, since a worker's precedes the server's."""
        start = max(0, os.fstat(self._log.fileno()).st_size - _LOG_TAIL_BYTES)
        text = os.pread(self._log.fileno(), _LOG_TAIL_BYTES, start).decode(errors="replace")
        lines = [line[:_MAX_LINE_LENGTH] for line in redact_secrets(text, [self.api_key]).splitlines() if line.strip()]
        for line in lines[-_LOG_TAIL_LINES:]:
            logging.getLogger("polycone").warning("vllm: %s", line)
        errors = (match[0] for line in lines if "WARNING" not in line and (match := _EXCEPTION_LINE.search(line)))
        return next(errors, lines[-1] if lines else None)

    def stop(self) -> None:
        """Stop the server and all of its processes."""
        self._process.communicate()
        self._log.close()
