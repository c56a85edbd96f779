"""Spreadsheets as examples: reading one, the job that it shows, and writing answers back."""
