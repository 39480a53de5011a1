"""A crash at each step of a commit, and a commit that reaches only some partitions, on a real broker."""

import asyncio
from functools import partial

import pytest

from cityahead.pipeline.kafka import clients
from cityahead.pipeline.kafka.changelog import Checkpoint
from cityahead.pipeline.kafka.transaction import TransactionWriter
from tests.kafka.markers import write_commit_marker

OUTPUTS = ["first", "second"]
STEPS = ["begin", "outputs", "state", "offsets", "commit", "after commit"]
STEP_BY_METHOD = {
    "begin_transaction": "begin",
    "send_offsets_to_transaction": "offsets",
    "commit_transaction": "commit",
}


class CrashError(Exception):
    pass


class CrashingProducer:
    """Forwards calls to a producer, and raises at `crash_step` once that is set."""

    def __init__(self, producer):
        self._producer, self.crash_step = producer, None

    def __getattr__(self, name):
        return partial(self._call, name)

    async def _call(self, name, *args, **kwargs):
        step = STEP_BY_METHOD.get(name, name)
        if name == "send_batch":
            step = "state" if args[1].endswith("state") else "outputs"
        if step == self.crash_step:
            raise CrashError
        result = await getattr(self._producer, name)(*args, **kwargs)
        if (step, self.crash_step) == ("commit", "after commit"):
            raise CrashError
        return result


class CounterTask:
    """Each run applies one input record: it adds one to a counter in the state, and publishes the sum."""

    def __init__(self, city):
        self._settings = city.settings
        self._topics = {name: city.create_topic(name, partitions=1) for name in ("in", "state", *OUTPUTS)}

    def increment_counter(self, crash_step=None, committed_topics=()):
        """After a crash at `crash_step`, only `committed_topics` get a commit marker."""
        asyncio.run(self._increment_counter(crash_step, committed_topics))

    async def _increment_counter(self, crash_step, committed_topics):
        source = self._topics["in"].name
        async with (
            clients.open_producer(self._settings, source) as producer,
            clients.open_consumer(self._settings) as consumer,
        ):
            crashing_producer = CrashingProducer(producer)
            writer = TransactionWriter(crashing_producer, self._topics["state"], 0, source)
            state, checkpoint = await writer.restore_state(consumer, self._settings)
            total = int(state.open_store("t").values.get("total", 0)) + 1
            assert (checkpoint.offsets[0] if checkpoint else 0) == total - 1
            state.open_store("t").put("total", b"%d" % total)
            for name in OUTPUTS:
                writer.buffer.add_records(self._topics[name], 0, [(b"k", b"%d" % total)])
            crashing_producer.crash_step = crash_step
            checkpoint = Checkpoint(input=source, partitions=1, offsets={0: total}, version=1)
            try:
                await writer.commit_transaction(state.drain_changelog(), checkpoint)
            finally:
                for name in committed_topics:
                    await write_commit_marker(producer, self._topics[name].name, 0)


def test_each_record_takes_effect_once_whichever_step_crashes(city):
    task = CounterTask(city)
    for step in STEPS:
        with pytest.raises(CrashError):
            task.increment_counter(step)
        task.increment_counter()
    assert city.read_messages("first") == list(range(1, len(STEPS) + 2))


@pytest.mark.parametrize(
    "committed_topics", [["state"], ["state", "first"], ["first"], OUTPUTS], ids="+".join
)
def test_torn_transaction_is_completed_once(city, committed_topics):
    task = CounterTask(city)
    task.increment_counter()
    with pytest.raises(CrashError):
        task.increment_counter("commit", committed_topics)
    with pytest.raises(CrashError):
        task.increment_counter("commit")
    task.increment_counter()
    assert [city.read_messages(name) for name in OUTPUTS] == [[1, 2, 3]] * 2
