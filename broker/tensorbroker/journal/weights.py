"""The log of some weights: one whole version, and the deltas that have followed it.

The whole version has a number for its key, and each delta a string. A delta's info is that number, the version that it
changes, and the version that it makes. Once the deltas outweigh the whole, the newest version is written whole. In
memory the index holds only the newest, so that a journal costs no second model.
"""

from collections.abc import Iterable, Mapping

from tensorbroker.core.effects import EntryKey, Stored
from tensorbroker.journal.keyed import Index, Indexed, KeyedLog, KeyedRecovery
from tensorbroker.journal.log import Files, Receipts, Volume
from tensorbroker.journal.records import DELTAS_FORMAT
from tensorbroker.wire import Value, delta

_MOST_DELTAS = 1000  # This bounds the time that a recovery takes.


class WeightsLog(KeyedLog):
    def patch(self, key: EntryKey, stored: Stored, delta: Value) -> None:
        base, size = self.index.entries[key], stored.values[0].size
        is_long = self.index.size + delta.size > 2 * size or len(self.index.entries) > _MOST_DELTAS
        if is_long and self.volume.writer.room > size:
            self.store(key, stored)
            return
        self.volume.require_format(DELTAS_FORMAT)
        super().store(f"delta {stored.info}", Stored([key, base.stored.info, stored.info], (delta, stored.values[1])))
        self.index.entries[key] = base._replace(stored=stored)

    def store(self, key: EntryKey, stored: Stored) -> None:
        self.drop(_deltas(self.index))
        super().store(key, stored)

    def _write(self, stored: dict[EntryKey, Stored], dropped: list[EntryKey], receipts: Receipts) -> None:
        super()._write(stored, dropped, receipts)
        _forget_values(self.index, stored)

    def _copy_forward(self, entries: Mapping[EntryKey, Indexed]) -> None:
        """Whichever entries must move, the newest version takes the place of them all."""
        known = self.index.entries or entries
        self._write(_wholes({key: entry.stored for key, entry in known.items()}), _deltas(self.index), {})


class WeightsRecovery(KeyedRecovery):
    def entries(self) -> dict[EntryKey, Stored]:
        """Applies the deltas. After a salvage the chain may have a gap, and then ends there."""
        entries = super().entries()
        links = [entries[name] for name in _deltas(self._index)]
        following, wholes = {tuple(link.info[:2]): link for link in links}, _wholes(entries)
        for key, (version, values) in wholes.items():
            chain, tree = [], values[0]
            while link := following.pop((key, version), None):
                version, values = link.info[2], link.values
                chain.append(delta.Delta(values[0], self._limits))
            wholes[key] = Stored(version, (delta.apply(tree, chain, self._limits, in_place=True), *values[1:]))
            self._index.entries[key] = self._index.entries[key]._replace(stored=wholes[key])
        _forget_values(self._index, entries)
        return wholes

    def open(self, volume: Volume, files: Files) -> WeightsLog:
        return WeightsLog(volume, self._index, files)


def _wholes(entries: Mapping[EntryKey, Stored]) -> dict[EntryKey, Stored]:
    return {key: stored for key, stored in entries.items() if not isinstance(key, str)}


def _deltas(index: Index) -> list[EntryKey]:
    return [key for key in index.entries if isinstance(key, str)]


def _forget_values(index: Index, keys: Iterable[EntryKey]) -> None:
    for key in keys:
        if isinstance(key, str):
            index.entries[key] = index.entries[key]._replace(stored=Stored(None, ()))
