"""Answers whether a job fits a device, before it runs."""
