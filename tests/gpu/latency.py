"""Times one batch on the CPU and on CUDA, and compares the outputs."""

import asyncio
import statistics
import time

import numpy as np

TOLERANCE = 5e-3
WARM_UP_COUNT = 3
REPEAT_COUNT = 20


async def measure_latency(run_inference, inputs):
    """Return the median latency in milliseconds, and the outputs."""
    durations_s = []
    for _ in range(WARM_UP_COUNT + REPEAT_COUNT):
        start_time = time.perf_counter()
        outputs = await run_inference(inputs)
        durations_s.append(time.perf_counter() - start_time)
    return 1000 * statistics.median(durations_s[WARM_UP_COUNT:]), outputs


def compare_devices(run_on_cpu, run_on_cuda, inputs):
    """Assert that both functions give the same outputs for `inputs`, and describe their latencies."""
    cpu_ms, expected = asyncio.run(measure_latency(run_on_cpu, inputs))
    cuda_ms, actual = asyncio.run(measure_latency(run_on_cuda, inputs))
    for output in expected:
        np.testing.assert_allclose(actual[output], expected[output], TOLERANCE, TOLERANCE, err_msg=output)
    batch_size, input_bytes = len(next(iter(inputs.values()))), sum(t.nbytes for t in inputs.values())
    return (
        f"batch_size={batch_size} ({input_bytes / 1024:.0f} KiB), CPU {cpu_ms:.2f} ms, CUDA {cuda_ms:.2f} ms"
    )
