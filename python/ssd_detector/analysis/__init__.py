"""Why a model misses: each false detection gets a cause."""
