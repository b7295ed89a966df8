"""Forks in code that has been through cloudpickle. Each prints the innermost frames' truth."""

import dataclasses
import functools
import json
import os
import sys

import cloudpickle


def fork(*in_this_file):
    """The arguments say, from the caller outwards, whether a frame's line lies in this file."""
    frames, frame = [], sys._getframe()
    for is_here in (True, *in_this_file):
        assert frame.f_code.co_filename == "<dynamic-code>"
        frames.append([__file__ if is_here else "<dynamic-code>", frame.f_code.co_name])
        frame = frame.f_back
    print(json.dumps(frames))
    # A child of its own for each fork, since a process records each place only once.
    if os.fork() == 0:
        os.waitpid(os.fork() or os._exit(0), 0)  # blame
        os._exit(0)
    os.wait()


def keep(function=None, **_options):
    return function or keep


@keep(
    default=1,
)
@keep
def decorated():
    fork(True)


def nested():
    def inner():
        fork(True, True)

    inner()


def generator_expression():
    return tuple(
        fork(True, True)
        for _ in range(1)  # on a line of its own
    )


def coroutine():
    async def größe():
        fork(True)

    try:  # noqa: SIM105
        größe().send(None)
    except StopIteration:
        pass


def class_body():
    class Local:
        fork(True, True)


class Actor:
    def __init__(self):
        fork(True)


@dataclasses.dataclass
class Generated:
    value: None = dataclasses.field(default_factory=functools.partial(fork, False))


# Line 12 of this file starts another function.
exec("\n" * 11 + "def executed():\n    fork(False)")
exec("executed_lambda = lambda: fork(False)")

FUNCTIONS = [decorated, nested, generator_expression, coroutine, class_body, Actor, Generated]
FUNCTIONS += [lambda: fork(True), globals()["executed"], globals()["executed_lambda"]]
with open(sys.argv[1], "wb") as file:
    cloudpickle.dump(FUNCTIONS, file)
