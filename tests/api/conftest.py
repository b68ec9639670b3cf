import pytest
import pytest_asyncio

from tests.support.scripted import CONTEXT, KEY, scripted_server
from tests.support.tiny import save_model


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def _module_server(tmp_path_factory):
    model = save_model(tmp_path_factory.mktemp("m"), num_hidden_layers=1, max_position_embeddings=CONTEXT)
    async with scripted_server(model, model, api_key=KEY) as server:
        yield server


@pytest.fixture
def api(_module_server):
    """Its tests run on the module's event loop."""
    _module_server.says = "fine"
    _module_server.requests.clear()
    _module_server.guard.refusals.clear()
    return _module_server
