"""Importing this lets pickles load that name a public function by the module it used to be in.

A pickle holds a function as its module and its name, and so does a saved model that refers to one.
"""

import sys

from pagewarp._core import append, attention, grouped_mm, merge, plan

sys.modules.update(
    {
        "pagewarp._append": append,
        "pagewarp._attention": attention,
        "pagewarp._grouped_mm": grouped_mm,
        "pagewarp._merge": merge,
        "pagewarp._plan": plan,
    }
)
