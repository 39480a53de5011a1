"""Vectorized random processes from which synthetic series are composed. Each returns [row, step]."""

import numpy as np
from numpy.random import Generator

from cityahead.operators.events import Array


class ProcessSampler:
    """Draws parameters and processes for `row_count` series of `length` steps of `step_hours` hours."""

    def __init__(self, rng: Generator, row_count: int, length: int, step_hours: float) -> None:
        self.rng, self.row_count, self.length, self.step_hours = rng, row_count, length, step_hours
        self.hours = np.arange(length) * step_hours
        self._fft_length = -(-length // 512) * 512
        self._angular_frequency = 2 * np.pi * np.fft.rfftfreq(self._fft_length, step_hours).astype(np.float32)

    def draw_uniform(self, low: float, high: float) -> Array:
        """Return one uniform parameter per row, as [row, 1]."""
        return self.rng.uniform(low, high, (self.row_count, 1)).astype(np.float32)

    def draw_log_uniform(self, low: float, high: float) -> Array:
        """Return one log-uniform parameter per row, as [row, 1]."""
        result: Array = np.exp(self.draw_uniform(np.log(low), np.log(high)))
        return result

    def draw_flag(self, probability: float) -> Array:
        """Return [row, 1] booleans that are true with `probability`."""
        return self.draw_uniform(0, 1) < probability

    def draw_white_noise(self) -> Array:
        """Return independent standard normal values."""
        return self.rng.standard_normal((self.row_count, self.length), np.float32)

    def draw_gaussian_process(
        self, *components: tuple[Array | float, Array | float], order: Array | float = 1
    ) -> Array:
        """Return a sum of stationary `components`: pairs of standard deviation and correlation hours.

        `order` 1 gives Ornstein-Uhlenbeck processes, and higher orders smoother ones.
        """
        power = np.zeros((self.row_count, len(self._angular_frequency)), np.float32)
        for deviation, correlation_hours in components:
            density = (1 + (self._angular_frequency * correlation_hours) ** 2) ** -order
            power += deviation**2 * density / density.mean(-1, keepdims=True)
        noise = self.rng.standard_normal((self.row_count, 2 * power.shape[1]), np.float32).view(np.complex64)
        return np.fft.irfft(noise * np.sqrt(power * self._fft_length / 2))[:, : self.length]

    def draw_shot_noise(
        self, interval_hours: Array, rise_hours: Array, decay_hours: Array, spread: float = 0.8
    ) -> Array:
        """Return non-negative pulses at Poisson times, with log-normal heights of median about 1.

        `interval_hours` is the mean time between pulses, and `spread` the deviation of their log heights.
        """
        shape = (self.row_count, self._fft_length)
        is_onset = self.rng.random(shape, np.float32) < self.step_hours / interval_hours
        impulses = np.zeros(shape, np.float32)
        impulses[is_onset] = self.rng.lognormal(0, spread, is_onset.sum())
        hours = np.arange(1, self._fft_length + 1, dtype=np.float32) * self.step_hours
        kernel = np.exp(-np.minimum(hours / decay_hours, 30)) * np.tanh(hours / rise_hours) ** 2
        kernel /= kernel.max(1, keepdims=True)
        pulses: Array = np.fft.irfft(np.fft.rfft(impulses) * np.fft.rfft(kernel))[:, : self.length]
        return np.maximum(pulses, 0)

    def compute_relaxation(self, equilibrium: Array, rate_per_hour: Array) -> Array:
        """Return a quantity that approaches the positive `equilibrium` at `rate_per_hour`; both may vary."""
        decay = np.broadcast_to(np.clip(rate_per_hour * self.step_hours, 1e-6, 20), equilibrium.shape)
        log_inflow = np.log(np.maximum(equilibrium, 1e-9) * -np.expm1(-decay))
        log_inflow[:, 0] = np.log(np.maximum(equilibrium[:, 0], 1e-9))
        # The recurrence x[t] = exp(-decay[t]) * x[t - 1] + inflow[t], as a cumulative sum of logarithms.
        total_decay = decay.cumsum(1, dtype=np.float64)
        result: Array = np.exp(np.logaddexp.accumulate(log_inflow + total_decay, axis=1) - total_decay)
        return result.astype(np.float32)

    def draw_intervals(self, probability: float, min_hours: float, max_hours: float) -> Array:
        """Return booleans that are true in one random interval in a fraction `probability` of the rows."""
        duration = self.draw_log_uniform(min_hours, max_hours)
        start = self.draw_uniform(0, 1) * (self.hours[-1] + duration) - duration
        result: Array = self.draw_flag(probability) & (self.hours >= start) & (self.hours < start + duration)
        return result

    def draw_sinusoid(self, period_hours: Array | float) -> Array:
        """Return a unit sinusoid with a random phase."""
        cycles = self.hours / period_hours + self.draw_uniform(0, 1)
        result: Array = np.sin((2 * np.pi * cycles).astype(np.float32))
        return result
