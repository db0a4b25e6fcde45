"""Integrates the conjugate variables out of a model, and checks the result against PyMC.

The *remainder* is the free variables that are not integrated out. The conjugate terms see it only
through a vector g of *given* values, which a `key` indexes.
"""
