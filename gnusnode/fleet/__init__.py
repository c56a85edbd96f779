"""Running a fleet from one place: its status, and the manifest that the operator signs."""
