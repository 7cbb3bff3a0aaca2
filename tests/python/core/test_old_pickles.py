"""Pickles of the public functions load, whichever release made them."""

import subprocess
import sys

OLD_MODULES = {
    "append_kv": "pagewarp._append",
    "attention": "pagewarp._attention",
    "grouped_mm": "pagewarp._grouped_mm",
    "merge_states": "pagewarp._merge",
    "plan": "pagewarp._plan",
}
LOAD = """
import pickle, sys
functions = [pickle.loads(text.encode()) for text in sys.argv[1:]]
import pagewarp
print(*(f.__name__ for f in functions if f is getattr(pagewarp, f.__name__)))
"""


def test_they_load_before_pagewarp_is_imported():
    pickles = [f"c{module}\n{name}\n." for name, module in OLD_MODULES.items()]
    loaded = subprocess.check_output([sys.executable, "-c", LOAD, *pickles], text=True)
    assert loaded.split() == [*OLD_MODULES]
