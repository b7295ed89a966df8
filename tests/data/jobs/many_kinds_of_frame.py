"""Forks from many kinds of frame, and prints each stack as Python itself sees it."""

import asyncio
import json
import os
import random
import sys
import threading

# Compiled anew under another name each time, so that every fork is a new place.
FORK = "def fork():\n    return os.fork(), list(stack_from(sys._getframe()))"
NAMES = ["plain", "é", "漢字", "🍴", os.fsdecode(b"\xff"), 'q"\\\n\x1b']
numbers = iter(range(10_000))


def stack_from(frame):
    while frame:
        code = frame.f_code
        yield {"file": code.co_filename, "line": frame.f_lineno, "function": code.co_name}
        frame = frame.f_back


def fork_here():
    number, scope = next(numbers), dict(globals())
    exec(compile(FORK, f"/{NAMES[number % len(NAMES)]}/{number}.py", "exec"), scope)
    child, stack = scope["fork"]()
    if child == 0:
        os._exit(0)
    os.waitpid(child, 0)
    print(json.dumps(stack))


class Constructed:
    def __init__(self, should_fork):
        if should_fork:
            fork_here()


def generator():
    yield fork_here()
    try:
        raise ValueError
    except ValueError:
        yield [fork_here() for _ in range(1)]


async def coroutine():
    await asyncio.sleep(0)
    fork_here()


def größe():
    # Often enough for the interpreter to specialise the call, and for a thread to copy the code.
    for turn in range(200):
        Constructed(turn == 199)


def random_module(generate):
    pieces = [
        "fork_here()",
        "x = [\n" + "1 + len(''),\n" * 90 + "fork_here()]",
        "x = (" + "len('') + " * 150 + "1, fork_here())",
        "for _ in range(2):\n    pass\nelse:\n    fork_here()",
        "x = (fork_here()\n" + "\n" * 200 + "if len('x') else 0)",
        "try:\n    pass\nfinally:\n    fork_here()",
    ]
    return "".join(
        "\n" * generate.choice([1, 2, 130, 5000]) + generate.choice(pieces) for _ in range(8)
    )


list(generator())
asyncio.new_event_loop().run_until_complete(coroutine())
größe()
thread = threading.Thread(target=größe)
thread.start()
thread.join()
for seed in range(6):
    exec(compile(random_module(random.Random(seed)), "/random.py", "exec"))
sys.exit()
