"""Reads data files and Hugging Face Hub datasets into problems."""
