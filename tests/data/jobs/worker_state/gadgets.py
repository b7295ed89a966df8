"""The tests install this in site-packages, as a library with every kind of state."""

import abc
import collections
import contextvars
import enum
import functools
import itertools
import multiprocessing
import os
import random
import threading
import weakref

SCALE = 1
REMOVED = "still here"
MISSING = object()
IMPORTED_UNDER = os.environ.get("GADGETS_MODE")
TOKEN = os.urandom(8)
REGISTRY = {"plain": str, "old": int}
STEPS = ["first"]
FLAGS = {"a"}
RECENT = collections.OrderedDict(a=1, b=2)
PRIORITIES = {"low": 1, "high": 2}
NESTED = ({"deep": [{"value": 0}]},)
TABLE = bytearray(4)
COUNTER = itertools.count()
GENERATOR = random.Random(0)
LOCAL = threading.local()
VARIABLE = contextvars.ContextVar("variable", default="unset")
COUNT = multiprocessing.get_context("fork").RawValue("i", 0)
HANDLE = None
LOCK = threading.Lock()
LOG = open("gadgets.log", "a")  # noqa: SIM115
WAITING, DONE = collections.deque([Ellipsis]), collections.deque()
SYMBOLS = set(range(100))


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Options:
    colour = Colour.RED

    def __init__(self, size):
        self.size = size

    def area(self):
        return self.size**2


class Limits:
    __slots__ = ("most",)


class Sized(abc.ABC):  # noqa: B024
    pass


class Forgetful:
    def __init__(self):
        self.cache = {}

    def __getstate__(self):
        return {"cache": {}}


class Plugin:
    known = {}  # noqa: RUF012

    def __init_subclass__(cls):
        Plugin.known[cls.__name__] = cls


class Builtin(Plugin):
    pass


class Sampler:
    """Each is seeded again in a child."""

    living = weakref.WeakSet()  # noqa: RUF012

    def __init__(self):
        self.generator = random.Random()
        Sampler.living.add(self)


def _after_fork():
    FORKS.append("child")
    for sampler in Sampler.living:
        sampler.generator.seed()
    LOCK.release()


FORKS = []
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=_after_fork)

SMALL, LARGE = Options(1), Options(100)
DEFAULT = SMALL
CHANGED_ALONE, REPLACED_DICT = Options(1), Options(1)
LIMITS = Limits()
LIMITS.most = 1


def scaled(number, offset=0, *, power=1):
    return (number * SCALE + offset) ** power


def double(number):
    return 2 * number


def version():
    return 1


def _make_switch():
    is_on = False

    def turn_on():
        nonlocal is_on
        is_on = True

    return turn_on, lambda: is_on


turn_on, is_on = _make_switch()


def wrap(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments) + 1

    return wrapper


@functools.lru_cache(maxsize=None)
def settings():
    return Options(1)


@functools.lru_cache(maxsize=None)
def times_scale(number):
    return number * SCALE


@functools.singledispatch
def show(value):
    return "anything"


times_scale(1), show(1.0)
