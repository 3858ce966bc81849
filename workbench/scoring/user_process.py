"""The process in which the user's functions run. `user_code` runs this file as a script.

It imports nothing of wb. A request is (action, path, name, arguments), and its reply is (True, the result) or
(False, (the exception's repr, its line in the user's file, the traceback, whether a module is missing)).
"""

import asyncio
import faulthandler
import importlib
import importlib.util
import inspect
import numbers
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator, Mapping
from decimal import Decimal
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

GRACE_SECONDS = 2.0
"""How long the user's code has to close its files and pools, once wb is done with it."""


@cache
def _module(path: Path) -> ModuleType:
    """Import a file under the name that Python gives it, by which a process pool finds its functions."""
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    # Its neighbours go last on the path, so that they hide no library.
    sys.path += [folder for folder in dict.fromkeys(map(str, (root, path.parent))) if folder not in sys.path]
    if parts and _is_found_in(parts[0], root):
        return importlib.import_module(".".join(parts))
    # The name is a library's, as with math.py, or another of the user's files has it.
    name = f"{path.stem.replace('.', '_')}_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_found_in(name: str, folder: Path) -> bool:
    spec = None if "." in name or name == "__main__" else importlib.util.find_spec(name)
    origins = (str(folder / f"{name}.py"), str(folder / name / "__init__.py"))
    return spec is not None and spec.origin in origins


def _plain(value: Any, depth: int = 0) -> Any:
    """Convert a result to built-in types, which wb can unpickle without the user's modules."""
    if hasattr(value, "tolist"):  # of numpy, torch or pandas
        value = value.tolist()
    if value is None or type(value) is str:
        return value
    if isinstance(value, numbers.Real | Decimal):
        return value if type(value) is int else float(value)
    if depth < 3 and isinstance(value, Mapping):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if depth < 3 and isinstance(value, list | tuple | Iterator):
        return [_plain(item, depth + 1) for item in value]
    return f"<{type(value).__name__}>"


def _parameters(function: Any) -> list[tuple[str, bool]]:
    """List each parameter's name, and whether it is required. `**` stands for any other keyword."""
    return [
        ("**", False) if each.kind is each.VAR_KEYWORD else (each.name, each.default is each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.kind is not each.VAR_POSITIONAL
    ]


def _answer(loop: asyncio.AbstractEventLoop, action: str, path: str, name: str, arguments: Any) -> Any:
    function = getattr(_module(Path(path)), name)
    if action == "parameters":
        return _parameters(function)

    logged: list[tuple[str, float]] = []
    callbacks = {
        "log_metric": lambda name, value: logged.append((str(name), float(value))),
        "log_extra": lambda column, values: None,
    }
    keywords, callback_names = arguments
    result = function(**keywords, **{name: callbacks[name] for name in callback_names})
    if inspect.isawaitable(result):
        result = loop.run_until_complete(result)
    return (str(result) if action == "text" else _plain(result)), logged


def _end_with_parent(lifeline: int) -> None:
    """Fork a watcher that kills this process group once wb has gone, even by SIGKILL.

    A thread would not do: a function that is stuck in a regular expression never lets another thread run.
    """
    server = os.getpid()
    if os.fork():
        os.close(lifeline)
        return
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    os.dup2(lifeline, 0)
    os.closerange(1, max(map(int, sys.argv[1:4])) + 1)
    os.read(0, 1)  # nothing is ever written
    deadline = time.monotonic() + GRACE_SECONDS
    while os.getppid() == server and time.monotonic() < deadline:
        time.sleep(0.02)
    os.killpg(0, signal.SIGKILL)


def serve() -> None:
    """Answer until wb closes the connection."""
    channel, lifeline, stack_file = map(int, sys.argv[1:4])
    project_folder = sys.argv[4]
    _end_with_parent(lifeline)
    del sys.argv[1:]
    connection = Connection(channel)
    # wb learns that this process has died when the connection closes, so no child may hold it open.
    os.set_inheritable(channel, False)
    os.register_at_fork(after_in_child=connection.close)
    faulthandler.register(signal.SIGUSR2, stack_file)
    sys.path.append(project_folder)
    sys.dont_write_bytecode = True  # a stale .pyc would hide an edit made within the same second
    # One loop serves all calls, since a client or a semaphore that a module keeps is bound to its loop.
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    while True:
        try:
            action, path, name, arguments = connection.recv()
        except (EOFError, ConnectionError):
            return
        try:
            reply = True, _answer(loop, action, path, name, arguments)
        except BaseException as error:  # a function may run a completion's code, which may exit
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == path]
            line, lacks_module = lines[-1] if lines else None, isinstance(error, ModuleNotFoundError)
            reply = False, (f"{error!r:.200}", line, traceback.format_exc(), lacks_module)
        connection.send(reply)


if __name__ == "__main__":
    serve()
