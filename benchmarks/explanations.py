"""The CPU time of one explanation on request, over its share of `--explain all`, without transport."""

import asyncio
import random
import time

from cityahead.operators.ablation import ExplanationSampler
from cityahead.operators.interfaces import Options
from cityahead.operators.state.store import StateManager
from cityahead.pipeline.codecs.json_encoder import encode_records
from cityahead.pipeline.explanations.retained import RetainedSamples
from cityahead.pipeline.inference.versions import Models
from cityahead.pipeline.interfaces import SourceBatch
from cityahead.pipeline.processor import InferenceProcessor
from cityahead.pipeline.recordings.batches import split_into_batches
from tests.driver import load_bundled_model, simulation

LIVE_EVENT_COUNT, REQUEST_COUNT = 300, 60


async def run_job(model, explanation_rate):
    """Return the CPU seconds after the windows, the prediction messages and the retained samples."""
    city, models, samples = simulation(model.job.name), Models(model, None), RetainedSamples(1 << 30)
    events = city.events.take(
        slice(city.events.available_time.searchsorted(city.live_from) + LIVE_EVENT_COUNT)
    )
    options, sampler = Options(city.live_from, city.lanes), ExplanationSampler(explanation_rate)
    processor = InferenceProcessor(lambda: models, StateManager(is_logged=False), options, sampler, samples)
    seconds, predictions = 0, []
    for batch in split_into_batches(events, "benchmark"):
        windows, start_s = processor.update_windows(SourceBatch(batch)), time.process_time()
        outputs = processor.collect_outputs(await processor.run_inference(windows))
        seconds += time.process_time() - start_s
        predictions += [
            m for name, messages in outputs if name == "predictions" for m in encode_records(messages)
        ]
    return seconds, predictions, samples


async def measure_ratio(model):
    all_s, *_ = await run_job(model, 1)
    none_s, predictions, samples = await run_job(model, 0)
    start_s = time.process_time()
    for prediction in random.Random(0).choices(predictions, k=REQUEST_COUNT):
        await samples.explain_prediction(prediction)
    return (time.process_time() - start_s) / REQUEST_COUNT / ((all_s - none_s) / len(predictions))


def ratios():
    return {
        f"{job} explanation on request / share of all": asyncio.run(measure_ratio(load_bundled_model(job)))
        for job in ("flow", "sensor", "motion")
    }


if __name__ == "__main__":
    print(ratios())
