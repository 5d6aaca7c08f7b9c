"""Lowtide under the libraries that people fine-tune with."""
