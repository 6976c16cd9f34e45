import random

import pytest

from tensorbroker.core import chained_dict


@pytest.mark.parametrize("seed", range(5))
def test_it_behaves_as_a_dict_and_no_part_outgrows_its_bound(monkeypatch, seed):
    monkeypatch.setattr(chained_dict, "_PART", 4)
    rng, chained, model, most_parts = random.Random(seed), chained_dict.ChainedDict(), {}, 0
    for step in range(1000):
        key = rng.randrange(30)
        if rng.random() < (0.7 if step // 100 % 2 else 0.1):
            chained[key] = model[key] = step
        else:
            assert chained.pop(key, None) == model.pop(key, None)
        assert list(chained.items()) == list(model.items())
        assert (len(chained), key in chained, chained.get(key)) == (len(model), key in model, model.get(key))
        assert all(0 < len(part) <= 4 for part in chained.parts) or chained.parts == [{}]
        most_parts = max(most_parts, len(chained.parts))
    assert most_parts > 3


def test_a_snapshot_does_not_see_later_changes(monkeypatch):
    monkeypatch.setattr(chained_dict, "_PART", 2)
    chained = chained_dict.ChainedDict()
    chained.update(a=1, b=2, c=3, d=4, e=5)
    with chained.snapshot() as items:
        assert next(items) == ("a", 1)
        chained.update(b=0, f=6, g=7)
        del chained["c"], chained["d"]
        assert list(items) == [("b", 2), ("c", 3), ("d", 4), ("e", 5)]
    assert dict(chained) == {"a": 1, "b": 0, "e": 5, "f": 6, "g": 7}
