from tests.sharing.conftest import _lasting_peer, consumer, new_peer  # noqa: F401
