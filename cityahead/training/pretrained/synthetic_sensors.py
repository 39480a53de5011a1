"""Synthetic sensor readings: air, rivers, estuaries, weather and generic signals, as [row, step]."""

import numpy as np

from cityahead.operators.events import DAY_MS, Array
from cityahead.training.pretrained.processes import ProcessSampler

TIDAL_CONSTITUENTS = ((12.4206, 1.0), (12.0, 0.45), (12.6583, 0.25), (23.9345, 0.5), (25.8193, 0.3))
"""Periods in hours and largest relative amplitudes of M2, S2, N2, K1 and O1."""


def generate_readings(sampler: ProcessSampler, time_ms: Array) -> Array:
    """Return readings of one random kind at the wall-clock times `time_ms` [step]."""
    probabilities = {
        _generate_air: 0.12,
        _generate_ventilated_air: 0.18,
        _generate_river: 0.12,
        _generate_solute: 0.1,
        _generate_estuary: 0.26,
        _generate_weather: 0.07,
        _generate_generic: 0.15,
    }
    generate = list(probabilities)[sampler.rng.choice(len(probabilities), p=list(probabilities.values()))]
    values = generate(sampler, _draw_daily_cycle(sampler, time_ms))
    variation = np.abs(np.diff(values)).mean(1, keepdims=True) + 1e-6
    is_positive = values.min(1, keepdims=True) >= 0
    noise = sampler.draw_white_noise()
    is_spike = sampler.draw_flag(0.25) & (noise > sampler.draw_uniform(2.5, 3.5))
    values = values + variation * noise * (
        sampler.draw_log_uniform(0.01, 0.7) + is_spike * sampler.draw_log_uniform(1, 20)
    )
    values = np.where(is_positive, np.maximum(values, 0), values)
    is_dropout = sampler.draw_flag(0.12) & (noise < -sampler.draw_uniform(1.7, 3))  # A fault that reads as 0.
    values = ~is_dropout * values * sampler.draw_log_uniform(1, 100) / variation
    values = np.where(sampler.draw_flag(0.4), np.rint(values), values)
    result: Array = np.where(sampler.draw_flag(0.3), 0.1 * values, values)
    return result


def _draw_daily_cycle(sampler: ProcessSampler, time_ms: Array) -> Array:
    angle = (2 * np.pi * (time_ms % DAY_MS) / DAY_MS).astype(np.float32)
    cycle = np.sin(angle + sampler.draw_uniform(0, 2 * np.pi))
    for harmonic in (2, 3):
        phase = sampler.draw_uniform(0, 2 * np.pi)
        cycle += sampler.draw_uniform(0, 1) / (harmonic - 1) ** 2 * np.sin(harmonic * angle + phase)
    result: Array = cycle * np.exp(
        sampler.draw_gaussian_process((sampler.draw_uniform(0.1, 0.6), 48), order=1.5)
    )
    return result


def _generate_air(sampler: ProcessSampler, daily_cycle: Array) -> Array:
    """Concentrations that accumulate in calm weather and are cleared by wind or rain."""
    log_level = sampler.draw_gaussian_process(
        (sampler.draw_uniform(0.2, 0.7), sampler.draw_log_uniform(4, 30)),
        (sampler.draw_uniform(0.05, 0.4), sampler.draw_log_uniform(100, 1000)),
        order=sampler.draw_uniform(1, 1.5),
    )
    clearing = sampler.draw_shot_noise(
        sampler.draw_log_uniform(40, 250),
        sampler.draw_log_uniform(1, 8),
        sampler.draw_log_uniform(10, 50),
        0.5,
    )
    log_level += sampler.draw_log_uniform(0.03, 0.5) * daily_cycle - sampler.draw_uniform(0, 3) * np.tanh(
        clearing
    )
    level = np.exp(log_level)
    noise = sampler.draw_gaussian_process(
        (sampler.draw_log_uniform(0.02, 0.2), sampler.draw_log_uniform(0.3, 3))
    )
    result: Array = np.abs(level + noise * np.sqrt(level * level.mean(1, keepdims=True)))
    return result


def _generate_ventilated_air(sampler: ProcessSampler, daily_cycle: Array) -> Array:
    """A box model: emissions raise the concentration, and a gusty wind replaces the air."""
    synoptic = sampler.draw_gaussian_process(
        (1, sampler.draw_log_uniform(6, 30)), order=sampler.draw_uniform(1, 1.8)
    )
    gusts = sampler.draw_gaussian_process((sampler.draw_uniform(0.2, 0.8), sampler.draw_log_uniform(0.5, 4)))
    front = np.maximum(synoptic - sampler.draw_uniform(-0.3, 1), 0) ** 0.7
    log_wind = sampler.draw_uniform(0.2, 0.8) * synoptic + sampler.draw_uniform(0, 3) * front + gusts
    log_wind += sampler.draw_log_uniform(0.1, 1) * daily_cycle
    ventilation = sampler.draw_log_uniform(0.015, 0.15) * np.exp(log_wind)
    log_emission = sampler.draw_gaussian_process(
        (sampler.draw_uniform(0.2, 0.8), sampler.draw_log_uniform(1, 8)),
        (sampler.draw_uniform(0.1, 0.5), sampler.draw_log_uniform(50, 1000)),
    )
    level = sampler.compute_relaxation(np.exp(log_emission - log_wind), ventilation)
    mean_level = level.mean(1, keepdims=True)
    level += sampler.draw_log_uniform(0.01, 0.3) * mean_level
    plumes = sampler.draw_gaussian_process(
        (sampler.draw_log_uniform(0.04, 0.25), sampler.draw_log_uniform(0.7, 6)),
        order=sampler.draw_uniform(1, 1.6),
    )
    plumes *= np.exp(sampler.draw_gaussian_process((sampler.draw_uniform(0.2, 0.7), 4)))
    result: Array = level * np.exp(np.clip(plumes + sampler.draw_uniform(0, 0.1) * daily_cycle, -2, 2))
    return result


def _draw_discharge(sampler: ProcessSampler) -> Array:
    """Return a river's discharge relative to its base flow, which is about 1."""
    storms = sampler.draw_shot_noise(
        sampler.draw_log_uniform(60, 1500),
        sampler.draw_log_uniform(1, 12),
        sampler.draw_log_uniform(8, 150),
        1.3,
    )
    base_flow = sampler.draw_gaussian_process(
        (sampler.draw_log_uniform(0.03, 0.6), sampler.draw_log_uniform(100, 1500)),
        order=sampler.draw_uniform(1.1, 2),
    )
    result: Array = np.exp(base_flow) + sampler.draw_log_uniform(0.2, 10) * storms
    return result


def _generate_river(sampler: ProcessSampler, daily_cycle: Array) -> Array:
    """Quantities that rise with discharge, such as level, or are diluted by it, such as solutes."""
    exponent = np.where(
        sampler.draw_flag(0.5), sampler.draw_uniform(0.3, 1.3), sampler.draw_uniform(-0.8, -0.15)
    )
    noise = sampler.draw_gaussian_process(
        (sampler.draw_log_uniform(0.002, 0.06), sampler.draw_log_uniform(2, 100))
    )
    log_factor = noise + sampler.draw_log_uniform(0.001, 0.06) * daily_cycle
    log_factor += sampler.draw_intervals(0.2, 5, 1000) * sampler.draw_uniform(-0.5, 0.5)
    result: Array = _draw_discharge(sampler) ** exponent * np.exp(log_factor)
    return result


def _generate_solute(sampler: ProcessSampler, daily_cycle: Array) -> Array:
    """A concentration that storms dilute within hours, and that recovers over days or weeks."""
    runoff = sampler.draw_shot_noise(
        sampler.draw_log_uniform(80, 1000),
        sampler.draw_log_uniform(0.5, 6),
        sampler.draw_log_uniform(2, 30),
        1.6,
    )
    runoff *= np.exp(sampler.draw_gaussian_process((sampler.draw_uniform(0, 1), 3), order=1.5))
    dilution, recovery = sampler.draw_log_uniform(0.003, 0.2) * runoff, sampler.draw_log_uniform(0.001, 0.03)
    source = np.exp(sampler.draw_gaussian_process((sampler.draw_log_uniform(0.05, 0.5), 300)))
    equilibrium = (recovery * source + dilution * sampler.draw_uniform(0.05, 0.4)) / (recovery + dilution)
    noise = sampler.draw_gaussian_process(
        (sampler.draw_log_uniform(0.001, 0.02), sampler.draw_log_uniform(1, 30)),
        order=sampler.draw_uniform(1, 2),
    )
    log_factor = noise * (1 + np.minimum(runoff, 10)) + sampler.draw_log_uniform(0.0005, 0.02) * daily_cycle
    result: Array = sampler.compute_relaxation(equilibrium, recovery + dilution) * np.exp(log_factor)
    return result


def _generate_estuary(sampler: ProcessSampler, daily_cycle: Array) -> Array:
    """A tidal water level, or a quantity that responds to it above a threshold, such as salinity."""
    tide = sampler.draw_sinusoid(TIDAL_CONSTITUENTS[0][0])
    for period_hours, amplitude in TIDAL_CONSTITUENTS[1:]:
        tide += amplitude * sampler.draw_uniform(0.2, 1.2) * sampler.draw_sinusoid(period_hours)
    surge = sampler.draw_gaussian_process(
        (sampler.draw_log_uniform(0.03, 0.5), sampler.draw_log_uniform(10, 200)),
        (sampler.draw_log_uniform(0.01, 0.2), sampler.draw_log_uniform(1, 5)),
    )
    level = tide + surge + 0.05 * daily_cycle
    # River flow pushes the salt front seawards, so that for weeks only the highest tides carry it back.
    threshold = sampler.draw_uniform(-1, 1.5) + sampler.draw_uniform(0, 1) * np.log(_draw_discharge(sampler))
    threshold += sampler.draw_gaussian_process((sampler.draw_uniform(0, 0.8), 300), order=1.5)
    excess = (level - threshold) * sampler.draw_log_uniform(0.5, 5)
    equilibrium = 1 + np.tanh(excess) + sampler.draw_log_uniform(0.002, 0.3) * np.exp(0.3 * surge)
    flood_rate = sampler.draw_log_uniform(0.7, 10)
    ebb_rate = flood_rate * sampler.draw_log_uniform(0.2, 1)
    response = sampler.compute_relaxation(
        equilibrium, np.where(np.gradient(tide, axis=1) > 0, flood_rate, ebb_rate)
    )
    mixing = sampler.draw_gaussian_process((sampler.draw_log_uniform(0.02, 0.6), 1))
    response *= np.exp(mixing * np.maximum(1 - response / 2, 0) * np.minimum(10 * response, 1))
    result: Array = np.where(sampler.draw_flag(0.2), level + sampler.draw_uniform(0, 10), response)
    return result


def _generate_weather(sampler: ProcessSampler, daily_cycle: Array) -> Array:
    """A daily cycle on top of synoptic and seasonal variation, with any offset."""
    anomaly = sampler.draw_gaussian_process(
        (1, sampler.draw_log_uniform(8, 100)),
        (sampler.draw_log_uniform(0.3, 3), sampler.draw_log_uniform(300, 2000)),
        order=sampler.draw_uniform(1, 2),
    )
    offset = sampler.draw_uniform(-0.3, 1) * sampler.draw_log_uniform(1, 200)
    result: Array = anomaly + sampler.draw_log_uniform(0.1, 4) * daily_cycle + offset
    return result


def _generate_generic(sampler: ProcessSampler, daily_cycle: Array) -> Array:
    """Any mixture of a stationary process, a cycle, a trend and level shifts, which may saturate."""
    step_hours = sampler.step_hours
    values = sampler.draw_log_uniform(0.02, 1) * sampler.draw_gaussian_process(
        (1, step_hours * sampler.draw_log_uniform(0.5, 1000)), order=sampler.draw_uniform(0.7, 2.2)
    )
    cycle = sampler.draw_sinusoid(step_hours * sampler.draw_log_uniform(3, 100))
    values += sampler.draw_flag(0.4) * np.tanh(
        cycle * sampler.draw_log_uniform(0.5, 5) + sampler.draw_uniform(-1, 1)
    )
    values += sampler.draw_flag(0.4) * sampler.draw_log_uniform(0.1, 2) * daily_cycle
    values += sampler.draw_flag(0.3) * sampler.draw_uniform(-10, 10) * sampler.hours / sampler.hours[-1]
    values += sampler.draw_intervals(0.4, 10 * step_hours, 3000 * step_hours) * sampler.draw_uniform(-3, 3)
    values = np.where(sampler.draw_flag(0.2), np.maximum(values, 0), values + sampler.draw_uniform(-3, 10))
    result: Array = np.where(sampler.draw_flag(0.15), values.max(1, keepdims=True) - values, values)
    return result
