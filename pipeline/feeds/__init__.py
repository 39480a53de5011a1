"""Follows public HTTP feeds into the sensor topic."""
