"""Runs writers in forked children and has them killed; see test_kill.py."""

import os
import signal
import sys
import time

import numpy as np

from lensvllm.disk import Scratch
from lensvllm.store import replacing
from lensvllm.store.labels import Label
from tests.support.stores import add, shrink_files, writer

CHANGES = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")


def job(store, mode, first, stop):
    """Store the numbers from ``first``, or from where the store has come to."""
    with writer(store, mode) as out:
        out.label_by_prompt({"square": Label.encode("square", "request", np.arange(stop) ** 2)})
        for number in range(max(out.next_prompt, first), stop):
            add(out, [number])
            if number % 3 == 2:
                out.commit()
                os.write(1, f"{number} ".encode())
        out.commit(complete=True)


def die_at(count):
    """Die just before the ``count``-th change to a file; with 0, tell how many there are."""
    made = [0]

    def hook(event, arguments):
        if event in CHANGES and (event != "open" or arguments[1] in ("w", "w+", "r+")):
            made[0] += 1
            if made[0] == count:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    return made


def serve():
    shrink_files()
    os.fsync = os.fstat  # A kill loses nothing that was not flushed.
    for line in sys.stdin:
        store, mode, first, stop, how, when = line.rstrip("\n").split("\t")
        if not (child := os.fork()):
            if how == "two renames":
                replacing._exchange = lambda *paths: False
            scratch = Scratch()
            made = die_at(0 if how == "seconds" else int(when))
            job(store, mode, int(first), int(stop))
            os.write(1, f"changes={made[0]} ".encode())
            scratch.remove()
            os._exit(0)
        if how == "seconds":
            time.sleep(float(when))
            os.kill(child, signal.SIGKILL)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    serve()
