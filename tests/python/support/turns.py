"""Times programs that each have a process, in short turns, so that all meet the same noise."""

import multiprocessing
import os
import re
import signal
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

TURN_SECONDS = 0.1


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def reset_peak_memory():
    Path("/proc/self/clear_refs").write_text("5")


def _serve(prepare, connection):
    call, baseline, figures = prepare()
    reset_peak_memory()  # The peak so far is that of compiling or loading.
    connection.send(figures)
    while connection.recv():
        call()  # Brings back what the others pushed out of the caches.
        times, end = [], time.perf_counter() + TURN_SECONDS
        while (started := time.perf_counter()) < end:
            call()
            times.append(time.perf_counter() - started)
        connection.send((times, megabytes("VmHWM") - baseline))


class _Contender:
    """Its process is stopped between turns, because idle thread pools spin."""

    def __init__(self, start_method, prepare):
        context = multiprocessing.get_context(start_method)
        self._connection, other_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(prepare, other_end))
        self.process.start()
        other_end.close()
        self.times = []
        if (figures := self._receive()) is not None:
            self.figures = figures

    def _receive(self):
        try:
            answer = self._connection.recv()
        except EOFError:
            self.process.join()
            self.figures = {"error": f"exit code {self.process.exitcode}"}
            return None
        os.kill(self.process.pid, signal.SIGSTOP)
        return answer

    def take_turn(self):
        if "error" in self.figures:
            return
        os.kill(self.process.pid, signal.SIGCONT)
        self._connection.send(True)
        if answer := self._receive():
            self.times += [statistics.median(answer[0])]
            self.figures |= {"ms": statistics.median(self.times) * 1e3, "memory_mb": answer[1]}


def time_in_turns(preparations, turns):
    """Each name's figures, with the median time of a call and the peak memory.

    A preparation is a start method of `multiprocessing`, and a function for the new process. That
    gives the call to time, the megabytes that do not count, and a dict of other figures.
    """
    contenders = {}
    with ExitStack() as stack:
        for name, preparation in preparations.items():
            contenders[name] = _Contender(*preparation)
            stack.callback(contenders[name].process.kill)
        for _ in range(turns):
            for contender in contenders.values():
                contender.take_turn()
    return {name: contender.figures for name, contender in contenders.items()}
