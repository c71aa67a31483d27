"""Runs the docs' code as a reader would, but against a server on a free port."""

import contextlib
import json
import os
import re
import subprocess
import sys

ADDRESS = re.compile(r"(?:http://)?(?:127\.0\.0\.1|localhost):\d+")
PATIENCE = 900  # seconds, enough for a download; it only turns a hang into a failure


def run(*command, cwd, stdin=""):
    """Returns the output of a command that must succeed."""
    done = subprocess.run(
        command, cwd=cwd, env=_environment(), input=stdin, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextlib.contextmanager
def served(arguments, python=sys.executable, cwd=None):
    """Yields the URL of `headlong ARGUMENTS`."""
    command = [python, "-m", "headlong", *arguments, "--port", "0"]
    with subprocess.Popen(command, cwd=cwd, env=_environment(), stderr=subprocess.PIPE, text=True) as server:
        try:
            yield _url(server.stderr)
        finally:
            server.terminate()
            server.communicate(timeout=PATIENCE)


def _url(log):
    for line in log:
        print(line, end="")  # for pytest to show, if the server fails
        if '"url"' in line:
            return json.loads(line)["url"]
    raise AssertionError("the server ended before it was ready")


def _environment():
    return os.environ | {"no_proxy": "127.0.0.1"}
