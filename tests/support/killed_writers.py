"""Run as a program: forks writers from this one warm process, and kills each at a random moment.

    python -m tests.support.killed_writers URL OPTIONS_AS_JSON ROUNDS

After each kill it prints one line of JSON, and waits for a line on its input.
"""

import json
import os
import random
import signal
import sys
import threading
import time
import traceback

import streamfmt as sf
from streamfmt.storage.store import Draft, Store

SAMPLES = 40
STORING = [
    step.__code__ for step in (Store.write, Store.create, *(kind.publish for kind in Draft.__subclasses__()))
]


def samples_of(round_number):
    return [{"round": round_number, "n": n, "text": f"{round_number} {n} " * 9} for n in range(SAMPLES)]


def write_until_killed(url, options, mode, round_number, steps, delay):
    """Write, and die `delay` seconds after the writer has asked its store for `steps` files."""
    asked = iter(range(steps - 1, -1, -1))

    def watch(frame, event, argument):
        storing = event == "call" and frame.f_code in STORING
        if storing and next(asked, None) == 0:
            if not delay:
                os.kill(os.getpid(), signal.SIGKILL)
            threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start()

    threading.settrace(watch)
    sys.settrace(watch)
    with sf.Writer(url, mode, chunk_size=10, storage_options=options) as writer:
        for sample in samples_of(round_number):
            writer.write(sample)
    time.sleep(120)


def main(url, options, rounds):
    generator = random.Random(0)
    sf.Writer("memory://warm").close()
    if options:
        import streamfmt.storage.s3  # noqa: F401 - so that no child has to
    for round_number in range(rounds):
        mode = generator.choice(["append", "overwrite"])
        # A write stores four chunks, the table, the root and its copy. The first two rounds die on the spot,
        # before the root and before its copy, so that both outcomes are seen however slow the machine is.
        steps = generator.choice([1, 2, 3, 4, 5, 6, 6, 7])
        delay = generator.uniform(0, generator.choice([0.001, 0.004, 0.02]))
        if round_number < 2:
            steps, delay = 6 + round_number, 0
        if not (child := os.fork()):
            try:
                write_until_killed(url, options, mode, round_number, steps, delay)
            except BaseException:  # noqa: BLE001
                traceback.print_exc()
            os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(json.dumps({"round": round_number, "mode": mode, "status": status}), flush=True)
        input()


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3]))
