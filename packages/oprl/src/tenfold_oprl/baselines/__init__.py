"""The methods that the paper compares with, each an advantage stage."""
