"""Checks of conjmc's answers against independent ones."""

from conjmc.checks.calibration import calibrate
from conjmc.checks.calibration_report import CalibrationReport
from conjmc.checks.report import ValidationReport
from conjmc.checks.validation import validate

__all__ = ["CalibrationReport", "ValidationReport", "calibrate", "validate"]
