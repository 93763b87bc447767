from tests.support.virtual_time import anyio_backend as anyio_backend
