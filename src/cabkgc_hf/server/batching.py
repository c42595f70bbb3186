"""Dynamic batching of concurrent requests, since queries share much of their computation."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple

BatchFunction = Callable[[list[Any]], list[Any]]
MAX_BATCH_ROWS = 256
# After a batch, wait this long for its clients to send their next requests.
BATCH_WAIT_SECONDS, BATCH_POLL_COUNT = 0.004, 4


class _PendingRequest(NamedTuple):
    batch_key: Hashable
    process_rows: BatchFunction
    rows: list[Any]
    future: asyncio.Future[list[Any]]


class RequestBatcher:
    """Merges concurrent requests into batches.

    One batch runs at a time and uses all CPU cores. A request from a single client is never
    delayed.
    """

    def __init__(self) -> None:
        self._pending: list[_PendingRequest] = []
        self._worker: asyncio.Task[None] | None = None
        self._executor = ThreadPoolExecutor(1)

    async def __call__(
        self, batch_key: Hashable, process_rows: BatchFunction, rows: list[Any]
    ) -> list[Any]:
        """Enqueue `rows` and return their results, in order.

        Args:
            batch_key: Requests with equal keys may be merged, so their `process_rows` must be
                equivalent.
            process_rows: Returns one result per input row.
            rows: The queries or triples of this request.
        """
        request = _PendingRequest(
            batch_key, process_rows, rows, asyncio.get_running_loop().create_future()
        )
        self._pending.append(request)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._process_pending())
        return await request.future

    async def _process_pending(self) -> None:
        while self._pending:
            requests_by_key: dict[Hashable, list[_PendingRequest]] = defaultdict(list)
            row_count = request_count = 0
            while self._pending and row_count < MAX_BATCH_ROWS:
                requests_by_key[(request := self._pending.pop(0)).batch_key].append(request)
                row_count, request_count = row_count + len(request.rows), request_count + 1
            for requests in requests_by_key.values():
                await self._process_batch(requests)
            client_count = request_count + len(self._pending)
            for _ in range(BATCH_POLL_COUNT if client_count > 1 else 0):
                if len(self._pending) < client_count:
                    await asyncio.sleep(BATCH_WAIT_SECONDS / BATCH_POLL_COUNT)

    async def _process_batch(self, requests: list[_PendingRequest]) -> None:
        rows = [row for request in requests for row in request.rows]
        batch_future = asyncio.get_running_loop().run_in_executor(
            self._executor, requests[0].process_rows, rows
        )
        await asyncio.wait([batch_future])
        results = iter(() if batch_future.exception() else batch_future.result())
        for request in requests:
            request_results = list(islice(results, len(request.rows)))
            if request.future.cancelled():
                continue
            if error := batch_future.exception():
                request.future.set_exception(error)
            else:
                request.future.set_result(request_results)
