"""Training: heads here, and specialists in `specialist/`. Only this package imports torch."""
