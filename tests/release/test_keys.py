"""The key files that a release made admit and refuse the same clients, whichever version reads them."""

import pytest

from tests.release.routes import ROUTES

pytestmark = [pytest.mark.system, pytest.mark.parametrize("route", [route for route in ROUTES if route.keys], ids=str)]


@pytest.mark.parametrize(
    ("name", "error"), [("client", None), ("added", None), ("revoked", "Unauthorized"), (None, "Unauthorized")]
)
def test_only_an_allowed_key_is_admitted(
    released_interpreter, current_interpreter, released_keys, address, namespace, name, error
):
    key = name and released_keys / f"{name}.key"
    for interpreter in released_interpreter, current_interpreter:
        with interpreter.connect(address, namespace=namespace, key=key) as client:
            assert client.run("errors.write") == error
