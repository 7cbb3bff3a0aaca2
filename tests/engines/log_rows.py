"""The plugins' tables, as the engines' logs get them."""

import re


class Rows(list):
    """Each is (part, who runs it) or (part, who runs it, why). Call it with a message."""

    def __call__(self, message):
        title, _, *lines = message.splitlines()
        assert title.startswith("pagewarp is")
        self.extend(tuple(re.split(" {2,}", line.strip())) for line in lines)

    def why(self):
        """Of the last row, which it removes. None for a part that pagewarp runs."""
        _, _, *why = self.pop()
        return why[0] if why else None
