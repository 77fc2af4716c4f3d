"""Why a model misses, and how its priors cover the data."""
