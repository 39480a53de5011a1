"""The data path: three Faust agents per task, connected by bounded channels.

While one batch is being committed, the next ones are in inference and a later one updates the windows.
Each agent takes its batches one at a time, which keeps their order.
"""

import asyncio
from collections.abc import AsyncIterable
from typing import Any

from cityahead.pipeline.health import record_heartbeat
from cityahead.pipeline.interfaces import SourceBatch
from cityahead.pipeline.task import StreamTask, WindowBatch


async def read_source(task: StreamTask, source_batches: Any) -> None:
    """Feed the first agent until the source ends or stops."""
    with task.abort_on_error():
        while True:
            batch = await task.source.read_batch(None if task.unapplied_count else task.idle_timeout_ms)
            task.unapplied_count += batch.signal == "data"
            await source_batches.put(batch)
            if batch.signal in ("end", "stop"):
                return


async def update_windows(stream: AsyncIterable[SourceBatch], task: StreamTask, window_batches: Any) -> None:
    processor = task.processor
    with task.abort_on_error():
        async for batch in stream:
            windows = processor.update_windows(batch)
            # The drain comes before the next batch is applied: at commit time the windows are further ahead.
            changelog = processor.drain_window_changelog()
            task.unapplied_count -= batch.signal == "data"
            task.idle_timeout_ms = processor.get_idle_timeout_ms() if batch.signal == "empty" else None
            await window_batches.put(WindowBatch(batch, windows, changelog))


async def run_inference(stream: AsyncIterable[WindowBatch], task: StreamTask, pending_batches: Any) -> None:
    with task.abort_on_error():
        async for batch in stream:
            await task.inference_slots.acquire()
            task.in_flight.append(asyncio.create_task(task.processor.run_inference(batch.windows)))
            await pending_batches.put(batch)


async def publish_results(stream: AsyncIterable[WindowBatch], task: StreamTask) -> None:
    processor, sink = task.processor, task.sink
    with task.abort_on_error():
        async for batch in stream:
            results = await task.in_flight.popleft()
            outputs = await processor.complete_outputs(results, processor.collect_outputs(results))
            sink.buffer_outputs(batch.source, outputs)
            task.changelog.update(batch.changelog)
            task.inference_slots.release()
            if task.should_commit(batch.source):
                task.changelog.update(processor.drain_evaluation_changelog())
                await sink.commit_transaction(task.changelog, batch.source.next_offsets, processor.version)
                task.changelog = {}
            record_heartbeat()
            if batch.source.signal in ("end", "stop"):
                task.finished.set_result(None)
