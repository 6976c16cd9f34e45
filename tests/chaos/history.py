"""What each process did and saw, one file each and a line per event, kept apart from anything that the broker says.

Each reset and each restore begins a new era. An event bears the era in which its call began, so the checker can tell
the calls that may have raced one of those from the calls that came after it.
"""

import json


class Diary:
    """Each event is one unbuffered write, so it outlasts a `kill -9` of its process."""

    def __init__(self, folder, process):
        self.process = process
        self._file = (folder / f"{process}.jsonl").open("ab", buffering=0)

    def note(self, era, activity, event, *details):
        self._file.write(json.dumps([era, self.process, activity, event, *details]).encode() + b"\n")

    def close(self):
        self._file.close()


class History:
    def __init__(self, folder):
        self._folder, self._offsets = folder, {}

    def news(self):
        """The events since the last call, in order for each process."""
        for path in self._folder.glob("*.jsonl"):
            offset = self._offsets.get(path, 0)
            if path.stat().st_size > offset:
                with path.open("rb") as file:
                    file.seek(offset)
                    whole = file.read().rpartition(b"\n")[0]
                self._offsets[path] = offset + len(whole) + bool(whole)
                yield from map(json.loads, whole.splitlines())
