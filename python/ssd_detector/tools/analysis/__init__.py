"""Why a model misses, and how its priors cover the data."""

from ssd_detector.tools.analysis.reports import analyze, report_priors

__all__ = ["analyze", "report_priors"]
