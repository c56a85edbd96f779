"""`fleet status`: every device's report, gathered on demand over the connections that exist."""
