"""PUB matches topics by prefix."""

import itertools

from tensorbroker.protocol.topics import DATA, NOTICE, Topic

NAMES = ["a", "ab", "a\0", "a/b", "b", "é"]
TOPICS = [Topic("epoch", *parts) for parts in itertools.product((DATA, NOTICE), NAMES, NAMES)]


def test_no_topic_is_a_prefix_of_another():
    encoded = [topic.encode() for topic in TOPICS]
    assert not any(one.startswith(other) for one, other in itertools.permutations(encoded, 2))


def test_a_topic_decodes_to_itself():
    assert [Topic.decode(topic.encode()) for topic in TOPICS] == TOPICS
