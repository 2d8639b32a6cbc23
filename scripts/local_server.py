"""Runs `shunt serve` on loopback, for scripts that measure it."""

import json
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit


@contextmanager
def serving(shunt: str, folder: Path, flags: list[str]) -> Iterator[str]:
    """Runs a server, and gives its address."""
    command = [shunt, "serve", str(folder), "--port", "0", *flags, "--log-format", "json", "--log-level", "info"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            log = ""
            for line in server.stderr:
                if '"msg":"ready"' in line:
                    break
                log += line
            else:
                raise SystemExit(log)
            threading.Thread(target=server.stderr.read).start()  # so that the pipe never fills
            yield urlsplit(json.loads(line)["url"]).netloc
        finally:
            server.terminate()
