"""Spreads examples over copies of one model, with a process for each GPU.

The copies exchange nothing. The command's process hands a window of examples to whichever is idle, and
receives its results a batch at a time. A single copy runs in the command's own process.
"""

import gc
import math
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from workbench.data.dataset import Example
from workbench.ds.plan import ranks_per_node
from workbench.errors import WorkbenchError
from workbench.hardware import detect
from workbench.inference.replica import Generation, Replica
from workbench.inference.stored_model import StoredModel
from workbench.nn.batches import sequences_of

Method = Callable[..., Iterator[dict[int, Any]]]
"""A method of `Replica`, which takes examples and any further arguments."""


def _exit_with_parent() -> None:
    """Wait for the command's process to end, so that one that is killed leaves no GPU occupied."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _serve(connection: Connection, threads: int, *replica_arguments: Any) -> None:
    """Load a replica and send its findings. Then answer each call with its batches, followed by None."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the command, which then ends this process
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # libraries log to stdout, which is for results
    torch.set_num_threads(threads)
    with suppress(EOFError, ConnectionError):
        try:
            replica = Replica(*replica_arguments)
            connection.send(replica.findings)
            while True:
                method, *arguments = connection.recv()
                for batch in method(replica, *arguments):
                    connection.send(batch)
                connection.send(None)
        except WorkbenchError as error:
            connection.send(error)


class Replicas(ExitStack):
    """The copies of a model. It is a context manager, which frees them."""

    def __init__(
        self, source: StoredModel, examples: Sequence[Example], generation: Generation | None = None
    ) -> None:
        """Load `launch.nproc` copies for these examples. Warnings go to `source.findings`."""
        super().__init__()
        self._name = source.name
        self._local: Replica | None = None
        self._connections: list[Connection] = []
        longest = max(len(sequence.input_ids) for example in examples for sequence in sequences_of(example))
        count = min(ranks_per_node(source.project, detect()), len(examples))
        if count == 1:
            self._local = Replica(source, longest, generation, 0)
            self.callback(self._free_local)
            source.findings += self._local.findings
            return
        try:
            for rank in range(count):
                # A new `StoredModel` leaves out the memory maps that the old one has cached.
                self._start(
                    max(torch.get_num_threads() // count, 1), replace(source), longest, generation, rank
                )
            findings = [finding for connection in self._connections for finding in self._receive(connection)]
        except BaseException:
            self.close()
            raise
        source.findings += dict.fromkeys(findings)

    def _free_local(self) -> None:
        self._local = None
        gc.collect()  # so that only one model is in memory at a time

    def _start(self, *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, *arguments), daemon=True)
        process.start()
        theirs.close()
        self._connections.append(self.enter_context(ours))
        self.callback(process.join)
        self.callback(process.kill)

    def _lost(self) -> WorkbenchError:
        fix = "It may have run out of memory. Try --nproc 1, or a smaller --batch-size."
        return WorkbenchError("a process that ran it has died", where=self._name, fix=fix, exit_code=1)

    def _receive(self, connection: Any) -> Any:
        try:
            message = connection.recv()
        except (EOFError, OSError):
            raise self._lost() from None
        if isinstance(message, WorkbenchError):
            raise message
        return message

    def map(
        self, method: Method, examples: Sequence[Example], window: int, *arguments: Any
    ) -> Iterator[dict[int, Any]]:
        """Call `method` on all examples, up to `window` at a time. Yield each batch's results, by index.

        The batches come in no fixed order.
        """
        if self._local:
            for start in range(0, len(examples), window):
                for batch in method(self._local, examples[start : start + window], *arguments):
                    yield {start + index: result for index, result in batch.items()}
            return
        window = min(window, math.ceil(len(examples) / len(self._connections)))
        starts = iter(range(0, len(examples), window))
        busy: dict[Any, int] = {}  # for each connection, where its window starts

        def assign(connection: Any) -> None:
            if (start := next(starts, None)) is not None:
                try:
                    connection.send((method, examples[start : start + window], *arguments))
                except ConnectionError:
                    raise self._lost() from None
                busy[connection] = start

        for connection in self._connections:
            assign(connection)
        while busy:
            for ready in wait(list(busy)):
                if (batch := self._receive(ready)) is None:
                    del busy[ready]
                    assign(ready)
                else:
                    yield {busy[ready] + index: result for index, result in batch.items()}
