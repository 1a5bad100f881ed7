import pytest

from tenfold.sandbox.client import Sandbox
from tenfold.sandbox.programs.tests import Pytest
from tenfold_inspectcoder.repair import RepairState

BUGGY = """\
from math import pi

LIMIT = 3


class Stack:
    kind = "lifo"

    def __init__(self, items):
        self.items = items

    def top(self):
        return self.items[0]

    def is_full(self):
        '''Whether another item fits.'''
        return len(self.items) >= LIMIT


if __name__ == "__main__":
    print(Stack([1]).top())
"""
FIXED = BUGGY.replace("[0]", "[-1]")
TEST = "from stack import Stack\ndef test_top():\n    assert Stack([1, 2]).top() == 2"
WILDCARD = FIXED.replace("return self.items[-1]", "return self\n\n    def __eq__(self, other):\n        return True")


def make_repair_state(truncated=False):
    tests = Pytest("stack.py", ["test_stack.py"], {"test_stack.py": TEST})
    state = RepairState(
        "", BUGGY, tests, Sandbox(), lambda _: True, reject_code_loss=True, is_reply_truncated=lambda: truncated
    )
    assert not state.run_tests()
    return state


def test_patch_that_deletes_code_is_rejected():
    state = make_repair_state()
    patches = {
        "LIMIT": FIXED.replace("LIMIT = 3", ""),
        "Stack.kind": FIXED.replace('kind = "lifo"', ""),
        "Stack.is_full": FIXED.replace("is_full", "other"),
        "the body of Stack.is_full": FIXED.replace("return len(self.items) >= LIMIT", "..."),
        "the docstring of Stack.is_full": FIXED.replace("'''Whether another item fits.'''", ""),
        "`if` block": FIXED.partition("if __name__")[0],
        "pi": FIXED.replace("from math import pi", ""),
    }
    for name, patch in patches.items():
        assert name in state.apply_patch(patch) and state.program == BUGGY
    assert state.apply_patch(FIXED) is None and state.outcome.passed


def test_patch_with_always_equal_object_fails_tests():
    state = make_repair_state()
    assert state.apply_patch(WILDCARD) is None
    assert not state.outcome.passed and "equal anything" in state.outcome.error


@pytest.mark.parametrize(("reply", "is_applied"), [(FIXED, False), (f"```python\n{FIXED}```\nThis", True)])
def test_truncated_patch_requires_closed_code_block(reply, is_applied):
    state = make_repair_state(truncated=True)
    state.apply_patch(reply)
    assert state.outcome.passed == is_applied
