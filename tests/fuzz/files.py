"""The files that users hand over: a saved table, and an entry of an allow list."""

from collections import Counter

import tensorbroker as tb
from tests.fuzz.allow_list import Entries
from tests.fuzz.saved_tables import Tables
from tests.fuzz.tape import Tape


class Target:
    def __init__(self, folder):
        self.outcomes, self.inputs = Counter(), []
        tables = "table", Tables(folder)
        self._readers = tables, tables, tables, ("entry", Entries(folder))

    def feed(self, data):
        self.inputs, tape = [data], Tape(data)
        name, reader = tape.pick(self._readers)
        try:
            self.outcomes[f"{name} {reader.read(tape)}"] += 1
        except (tb.Invalid, tb.LimitExceeded):
            self.outcomes[f"{name} refused"] += 1

    def close(self):
        pass
