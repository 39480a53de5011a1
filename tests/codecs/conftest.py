import pytest

from tests.services.schema_registry import serve_registry


@pytest.fixture
def registry():
    with serve_registry() as state:
        yield state
