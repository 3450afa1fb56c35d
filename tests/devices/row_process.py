"""Run the rows of a table in a child process, so that a crash fails only its own row."""

import faulthandler
import json
import os
import subprocess
import sys
import tempfile
import traceback


class RowProcess:
    """Talks to `python -m module`, which calls `serve`. It is started again after a crash."""

    def __init__(self, module):
        self._command, self._child = [sys.executable, "-m", module], None

    def failure_of(self, row):
        """The row's traceback, or None if it passed."""
        if self._child is None:
            self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
            self._child = subprocess.Popen(self._command, text=True, **pipes)
        print(row, file=self._child.stdin, flush=True)
        if answer := self._child.stdout.readline():
            return json.loads(answer)
        status = self._child.wait()
        self._log.seek(0)
        log = self._log.read()
        self.close()
        return f"{log}\nthe child process ended with status {status}"

    def close(self):
        if self._child is not None:
            self._child.kill()
            self._child.communicate()
            self._log.close()
            self._child = None


def serve(run):
    """Run the rows that the command line names, or else answer a `RowProcess`."""
    faulthandler.enable()
    if rows := sys.argv[1:]:
        for row in rows:
            run(row)
            print(row, "passed")
        return
    # Whatever a row prints must not pass for an answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        faulthandler.dump_traceback_later(120, exit=True)
        failure = None
        try:
            run(line.strip())
        except Exception:
            failure = traceback.format_exc()
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(failure), file=answers, flush=True)
