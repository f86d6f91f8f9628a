"""What all routes share: guards, delivery, metrics and the request log."""
