"""What `poll` needs of a feed."""

from collections.abc import AsyncIterator
from typing import Any, Protocol

from yarl import URL

from cityahead.operators.state.store import StateManager
from cityahead.pipeline.feeds.client import FeedClient

Readings = list[dict[str, Any]]
"""Input messages of the sensor job."""


class Feed(Protocol):
    url: URL
    ttl_s: float
    """For how long the newest response said that the feed will not change."""

    def read_pages(self, client: FeedClient, state: StateManager) -> AsyncIterator[Readings]:
        """Poll once, and yield each page's readings that `state` does not show as written.

        The changes to `state` are committed atomically with the page that is yielded after them.
        """
