"""Replies with values, as messages. A large reply goes only as fast as its client reads it, so that the client's other
replies, such as the acknowledgements of its inserts, never wait behind gigabytes."""

from collections import deque
from collections.abc import Callable, Sequence

from tensorbroker.wire import Frame, Header, Value, multipart

CHUNKS_IN_FLIGHT = 4

Message = tuple[Header, Sequence[Frame]]


class Downloads(dict[int, deque[list[Frame]]]):
    """The chunks that one connection is still owed, by the id of their request. The loop's thread owns them."""

    def start(
        self, header: Header, values: Sequence[Value], lend: Callable[[Value], bool], inline: bool = False
    ) -> list[Message]:
        if "stream" in header:  # Whoever takes weights piece by piece wants their meta before their tensors.
            values = values[::-1]
        manifest, chunks = multipart.split(values, lend, inline)
        header = {**header, "values": manifest}
        if len(chunks) == 1:
            return [(header, chunks[0])]
        if len(chunks) > CHUNKS_IN_FLIGHT:
            self[header["id"]] = deque(chunks[CHUNKS_IN_FLIGHT:])
            header["paced"] = True
        following = {"op": "chunk", "id": header["id"]}
        return [(following if index else header, frames) for index, frames in enumerate(chunks[:CHUNKS_IN_FLIGHT])]

    def more(self, request_id: int) -> list[Message]:
        """The client has read a chunk, which makes room for the next."""
        if request_id not in self:
            return []
        frames = self[request_id].popleft()
        if not self[request_id]:
            del self[request_id]
        return [({"op": "chunk", "id": request_id}, frames)]
