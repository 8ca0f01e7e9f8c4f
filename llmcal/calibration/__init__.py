"""Fit, store and apply a calibrator."""
