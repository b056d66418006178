import pytest

from tests.support.tools import missing
from towline.coordinator.store.database import open_database


@pytest.fixture(scope="session")
def postgres_server():
    from tests.support.postgres import Postgres, find_programs

    if not find_programs():
        missing("needs a PostgreSQL server, 15 or newer: install one, such as Debian's `postgresql`")
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    """The server, with nothing in its database. Leave it running."""
    postgres_server.empty()
    return postgres_server


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request):
    """What `open_database` takes beside a folder, for each kind of store in turn."""
    return request.getfixturevalue("postgres").url if request.param == "postgres" else None


@pytest.fixture
def engine(tmp_path, database_url):
    with open_database(tmp_path, database_url) as engine:
        yield engine
