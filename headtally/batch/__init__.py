"""Counting files in bulk: jobs, resumable output and Ray."""
