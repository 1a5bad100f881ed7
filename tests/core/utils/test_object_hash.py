import subprocess
import sys
import types

import pytest

from tenfold.utils.object_hash import hash_object

SOURCE = """
import dataclasses, enum, functools, math, re
import numpy as np

WORDS = {"alpha", "beta", "gamma", "delta"}
PATTERN = re.compile("a+")
TABLE = np.arange(3)

class Mode(enum.StrEnum):
    strict = "strict"

@functools.cache
def count_down(n):
    return n and count_down(n - 1)

@dataclasses.dataclass
class Grader:
    weight: float = 0.5
    LIMIT = 7

    @property
    def bonus(self):
        return 11

    @staticmethod
    def offset():
        return 13

    def __call__(self, text, power=2):
        return math.floor(count_down(3)) + (text in WORDS) + bool(PATTERN.match(text)) + TABLE[0] + len(Mode.strict)

def make_reward(scale):
    '''First docstring.'''
    grader = Grader()
    return lambda completions: [scale * grader(text) for text in completions]

def describe():
    '''Second docstring.'''

value = [functools.partial(make_reward(17), ["x"]), describe]
"""


def hash_source(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return hash_object(namespace["value"])[0]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"delta"', '"epsilon"'),
        ('"a+"', '"b+"'),
        ("arange(3)", "arange(4)"),
        ('"strict"', '"lax"'),
        ("n - 1", "n - 2"),
        ("0.5", "0.6"),
        ("= 7", "= 8"),
        ("11", "12"),
        ("13", "14"),
        ("power=2", "power=3"),
        ("floor", "ceil"),
        ("17", "18"),
        ('["x"]', '["y"]'),
        ("Second", "Other"),
    ],
)
def test_hash_changes_with_anything_the_object_depends_on(old, new):
    assert hash_source(SOURCE) == hash_source(SOURCE) != hash_source(SOURCE.replace(old, new))


def test_hash_ignores_line_numbers_and_unused_globals():
    assert hash_source(SOURCE) == hash_source(f"# A comment.\nUNUSED = 1\n{SOURCE}")


def test_hash_is_equal_in_processes_with_other_string_hashes():
    script = f"{SOURCE}\nfrom tenfold.utils.object_hash import hash_object\nprint(hash_object(value)[0])"
    prefixes = (["env", f"PYTHONHASHSEED={seed}"] for seed in (1, 2))
    assert len({subprocess.check_output([*prefix, sys.executable, "-c", script]) for prefix in prefixes}) == 1


@pytest.mark.parametrize("source", ["import settings\nvalue = lambda: settings.X", "def value():\n import settings"])
@pytest.mark.parametrize("location", [{"__file__": "/project/settings.py"}, {"__path__": ["/project/settings"]}])
def test_hash_follows_a_users_module(source, location, monkeypatch):
    module = types.ModuleType("tenfold_settings")
    vars(module).update(location, X=1)
    monkeypatch.setitem(sys.modules, "tenfold_settings", module)
    source = source.replace("settings", "tenfold_settings")
    before = hash_source(source)
    assert hash_source(source) == before
    module.X = 2
    assert hash_source(source) != before
