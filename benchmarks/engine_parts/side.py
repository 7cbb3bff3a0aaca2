"""One side of the comparison: a `Runner` in a process of its own."""

import multiprocessing
import os
import signal
import time
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing import resource_tracker
from typing import Any, cast

from engine_parts.engines import Engine

SECONDS_TO_STOP = 20


class Side:
    def __init__(self, engine: Engine, name: str, plugins: list[str]) -> None:
        self.name = name
        # Started here, it outlives the side and removes the shared memory that its workers leave.
        resource_tracker.ensure_running()
        # Forking is safe, since this process imports neither PyTorch nor the engine.
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=self._serve, args=(theirs, engine, plugins))
        self._process.start()
        # The workers join this group, so they can be stopped even after the side has died.
        self._group = cast(int, self._process.pid)
        os.setpgid(self._group, self._group)
        theirs.close()

    def ask(self, method: str, *args: Any) -> None:
        with suppress(ConnectionError):  # `answer` reports a side that has died.
            self._pipe.send((method, args))

    def answer(self, failure: str) -> Any:
        """There is no time limit, since a first start may compile for many minutes."""
        # Workers inherit the pipe, so it need not close when the side dies.
        while not self._pipe.poll(0.5) and self._process.is_alive():
            pass
        with suppress(EOFError, ConnectionError):
            if self._pipe.poll():
                error, value = self._pipe.recv()
                if error:
                    raise SystemExit(f"{self.name} {failure}: {error}")
                return value
        self._process.join(1)
        raise SystemExit(f"{self.name} {failure}: it died with exit code {self._process.exitcode}")

    def stop(self) -> None:
        """Waits for the workers too, because the next side needs their memory."""
        deadline = time.monotonic() + SECONDS_TO_STOP
        with suppress(ProcessLookupError):
            os.killpg(self._group, signal.SIGKILL)  # Workers are slow to obey a SIGTERM.
            while time.monotonic() < deadline:
                self._process.is_alive()  # Collects it, or it would stay in the group.
                os.killpg(self._group, 0)
                time.sleep(0.05)
        self._process.join()
        self._pipe.close()

    def _serve(self, pipe: Any, engine: Engine, plugins: list[str]) -> None:
        self._pipe.close()
        os.environ.update(engine.environment | dict(os.environ))
        # To SGLang, an empty value allows every plugin.
        os.environ[engine.plugin_variable] = ",".join(plugins) or ","
        try:
            runner = import_module(engine.runner).Runner()
            while True:
                method, args = pipe.recv()
                pipe.send((None, getattr(runner, method)(*args)))
        except SystemExit as refusal:
            pipe.send((str(refusal) or "it exited", None))
        except Exception as error:
            traceback.print_exc()
            pipe.send((f"{type(error).__name__}: {error}", None))
