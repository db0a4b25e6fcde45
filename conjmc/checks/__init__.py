"""Checks of conjmc's answers against independent ones."""

from conjmc.checks.report import ValidationReport
from conjmc.checks.validation import validate

__all__ = ["ValidationReport", "validate"]
