"""How messages show other people's text."""

from tensorbroker._errors import quote


def test_joiners_are_kept_only_where_a_script_needs_them():
    for written in "\u0645\u06cc\u200c\u062e\u0648\u0627\u0647\u0645", "\U0001f469\u200d\U0001f52c":
        assert quote(written) == f"'{written}'"
    for hidden in "zero\u200dwidth", "\u06cc\\u200c\u062e", "\u06cc\u202e\u062e":
        assert quote(hidden) == repr(hidden)
