"""What ``report=`` writes: each stage as planned and as measured, and a timeline."""

from contractile.driver.reports.figures import JobReport
from contractile.driver.reports.gathering import current_report, reporting

__all__ = ["JobReport", "current_report", "reporting"]
