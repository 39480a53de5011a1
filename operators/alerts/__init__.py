"""Alert rules, evaluated on a job's predictions and observations inside its task."""
