"""The Python client. It imports no Faust, ONNX Runtime or Triton client."""

from cityahead.client.asynchronous import AsyncClient
from cityahead.client.http import ApiError
from cityahead.client.synchronous import Client

__all__ = ["ApiError", "AsyncClient", "Client"]
